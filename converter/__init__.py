"""From a model file to an output folder."""
