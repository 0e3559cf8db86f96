"""What holds for a program: aliases and effects, ranks and dtypes, sizes, strides."""
