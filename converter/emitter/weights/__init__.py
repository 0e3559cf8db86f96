"""Decide what is stored, and write it."""
