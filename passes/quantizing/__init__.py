"""Quantizes a float graph to int8, calibrated on examples."""
