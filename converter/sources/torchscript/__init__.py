"""From a loaded TorchScript module to the IR. `program.read_program` is the way in."""
