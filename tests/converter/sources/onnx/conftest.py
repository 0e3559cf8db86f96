import itertools
import warnings

import onnx
import pytest
import torch

import unjit


@pytest.fixture
def written(tmp_path):
    """Save a graph that is given in ONNX's text form, and return the path."""
    numbers = itertools.count()

    def write(graph, opset=18, more=""):
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}{more}]> graph {graph}')
        onnx.save(model, path := tmp_path / f"graph{next(numbers)}.onnx")
        return path

    return write


@pytest.fixture
def exported(tmp_path):
    """Export a module with `dynamic` axes in each input, by default with the TorchScript exporter."""

    def export(module, *args, dynamic=(0,), dynamo=False, **options):
        axes = {axis: ("batch", "length", "height", "width", "depth")[axis] for axis in dynamic}
        names = [f"x{index or ''}" for index in range(len(args))]
        if dynamo:
            options |= {"dynamic_shapes": [axes] * len(args), "verbose": False}
        else:
            options |= {"dynamic_axes": dict.fromkeys(names, axes), "input_names": names}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module.eval(), args, path := tmp_path / "exported.onnx", dynamo=dynamo, **options)
        return path

    return export


@pytest.fixture
def code_of():
    """Convert and verify a file, and return its model.py."""

    def convert(path, *examples, **options):
        conversion = unjit.convert(path, path.with_suffix(""), examples=examples, **options)
        assert conversion.verdict and not conversion.notes
        return (conversion.folder / "model.py").read_text()

    return convert
