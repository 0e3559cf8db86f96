"""The Python for one op."""
