"""Guarding the standard file descriptors."""

import os


def fill_standard_descriptors() -> None:
    """A socket that took the number of a closed stream would be sent what is printed there."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
