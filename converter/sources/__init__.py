"""Model files. Each format's package reads one into the IR, and runs it as it was saved."""
