"""Answers read from a broker, as typed records that any front end can show."""
