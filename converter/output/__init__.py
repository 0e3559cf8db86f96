"""The output folder, and the files in it that no target owns."""
