"""Finding the constraint and moving workers to it. Pure functions of measurements: no I/O."""
