"""Compares a generated model with its source."""
