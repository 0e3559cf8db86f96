"""Passes that keep every bit of the results."""
