"""Brokers with transactions: SQLite, PostgreSQL and Redis."""
