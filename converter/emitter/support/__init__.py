"""Functions whose source is copied into `model.py` when it needs them."""
