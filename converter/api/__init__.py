"""The operations that `unjit` offers, each readable from top to bottom."""
