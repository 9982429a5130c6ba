"""What a user declares and holds."""
