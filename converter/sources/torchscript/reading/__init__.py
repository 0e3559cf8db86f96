"""From an archive's text and pickles to typed graphs and plain objects, without TorchScript.

`syntax`, `types`, `unit` and `pickles` do not import torch, so that a trace can be described at once.
"""
