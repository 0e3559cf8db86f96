"""`unjit pnnx`: pnnx's command line and files, over the ordinary conversion."""
