"""A program of its own: lower.py FOLDER FILE. It turns FOLDER/model.pt2 into an ExecuTorch FILE.

FOLDER/missing.json lists each op that the runtime has no kernel for, with its module. Then no FILE is written.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime


def _missing(program: Any) -> list[tuple[str, str]]:
    known = {name.partition(".")[0] for name in Runtime.get().operator_registry.operator_names}
    found = []
    for node in program.graph.nodes:
        name = getattr(getattr(node.target, "_schema", None), "name", "")
        if name and name not in known and not name.startswith(("aten::sym_", "aten::_assert", "aten::_local_scalar")):
            modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
            found.append((name, modules[-1] if modules else ""))
    return found


def main(folder: Path, file: Path) -> None:
    lowered = to_edge_transform_and_lower(
        torch.export.load(folder / "model.pt2"),
        partitioner=[XnnpackPartitioner()],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    (folder / "missing.json").write_text(json.dumps(missing := _missing(lowered.exported_program())))
    if not missing:
        file.write_bytes(lowered.to_executorch().buffer)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
