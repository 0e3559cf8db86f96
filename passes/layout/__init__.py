"""Merges pads, crops and transposes. `steps` has the rules, `form` the normal form, and `compose` the pass."""
