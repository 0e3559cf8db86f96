"""A file becomes the IR."""
