"""The core suite on every supported Python, on the lowest dependencies, and on Windows Python."""
