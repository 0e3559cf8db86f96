"""Fits a graph to an edge runtime, whose kernels differ from torch's on zeros, infinities, NaN and large ints."""
