"""The targets that go through `torch.export`: the exported program itself, and ExecuTorch."""
