import tempfile
from pathlib import Path

from converter.tracer.script.program import read_program
from converter.tracer.script.unit import Unit
from converter.verify.standalone import Script


def program_of(saved):
    """The IR of a TorchScript file, given as bytes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt")
        path.write_bytes(saved)
        script = Script(path)
        return read_program(script.module, Unit(script.unit, path))
