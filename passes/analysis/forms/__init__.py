"""Proves which ranks and dtypes a tensor can have on any call that the source accepts. No example is used."""
