"""Stored counts and alerts: the database, its queries and the report."""
