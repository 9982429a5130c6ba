"""Duto against other libraries, on the same server and at the same durability."""
