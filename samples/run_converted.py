"""Use a converted model as its owner would: import it, load it, call it. Needs only torch and safetensors.

Usage: python samples/run_converted.py FOLDER
"""

import importlib
import sys
from pathlib import Path

import torch


def main(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    model = importlib.import_module("model").load()
    args = torch.load(folder / "reference.pt", weights_only=True)["calls"][0]["args"]
    with torch.no_grad():
        result = model(*args)
    outputs = result if isinstance(result, tuple) else (result,)
    print("model.py gives", *(list(output.shape) for output in outputs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
