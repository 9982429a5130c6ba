"""A fixture of each stored format, which every later release must open."""
