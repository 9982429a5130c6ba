"""Seeded faults against real runners and brokers: `python -m tests.chaos --help`."""
