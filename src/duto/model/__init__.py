"""Plain data, and the rules about it that need no I/O."""
