import tempfile
from pathlib import Path

from unjit.converter.sources.torchscript.program import read_program
from unjit.converter.sources.torchscript.running import Script
from unjit.converter.sources.torchscript.unit import Unit


def program_of(saved):
    """The IR of a TorchScript file, given as bytes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt")
        path.write_bytes(saved)
        script = Script(path)
        return read_program(script.module, Unit(script.unit, path), {})
