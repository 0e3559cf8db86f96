"""From a program of torch.export, or a live module, to the IR. `file`, `sizes` and `running` are parts of check.py."""
