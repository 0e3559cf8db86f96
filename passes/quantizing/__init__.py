"""Make an int8 graph of a float one, from what it does on examples."""
