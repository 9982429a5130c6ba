"""The process that owns the broker, and feeds and supervises workers. It runs no filter."""
