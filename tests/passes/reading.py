import tempfile
from pathlib import Path

from unjit.converter.sources.interface import open_source


def program_of(saved):
    """The IR of a TorchScript file, given as bytes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt")
        path.write_bytes(saved)
        return open_source(path).program()
