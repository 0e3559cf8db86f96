"""Pads, crops and transposes as one algebra: `steps` has its rules, `form` its normal form, `compose` its pass."""
