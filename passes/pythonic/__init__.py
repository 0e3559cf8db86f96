"""Passes that bring the IR into the shape of the Python that it will become."""
