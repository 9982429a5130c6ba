"""What was released, and what this version owes to it. Each release has a folder here."""
