"""This version of Duto against the last release, each running its own code."""
