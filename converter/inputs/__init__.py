"""The calls that a model is run on: parsed, read from files, or made up."""
