"""Two ways to run a TorchScript file as it was saved. Neither shares code with the reader, which they check."""
