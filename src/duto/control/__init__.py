"""The queries and actions that Python, the terminal and the page share."""
