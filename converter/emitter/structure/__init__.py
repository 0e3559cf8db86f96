"""Reshape the IR like the Python that it will become."""
