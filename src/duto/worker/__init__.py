"""The process that runs a filter's code. It only computes; the runner owns the broker."""
