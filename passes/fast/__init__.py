"""The passes of `--optimize fast`, whose results are equal within rounding."""
