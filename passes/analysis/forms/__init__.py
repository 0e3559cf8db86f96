"""The ranks and dtypes that a tensor can have on any call that the source accepts. No example has a part in it."""
