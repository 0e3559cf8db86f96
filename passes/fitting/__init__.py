"""Fit a graph to the kernels of an edge runtime, which part from torch's at odd values."""
