"""Run ONNX's own node test cases through the reader, the passes and the emitter.

    python -m tests.converter.sources.onnx.node_cases [PATTERN]

A case counts if all its ops are among those that PyTorch's two exporters emit. Each runs as it is
published, and again as an exporter would write it: with dynamic axes, and constants for the other inputs.
"""

import importlib.util
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from onnx.backend.test.case import node

from unjit.converter.build import build
from unjit.converter.errors import UnsupportedError
from unjit.converter.inputs.calls import Example
from unjit.converter.results import Options
from unjit.converter.sources.onnx.program import read_program
from unjit.converter.sources.onnx.rewriting import RANDOM
from unjit.converter.sources.onnx.running import OnnxModel
from unjit.converter.sources.onnx.structure import nodes_of
from unjit.converter.sources.onnx.terms import from_array
from unjit.converter.values import Call
from unjit.converter.verify.comparison import Comparison, Tolerance
from unjit.converter.verify.judging import load_model
from unjit.passes.ir.lint import lint


def exported_ops():
    """The standard ops that the TorchScript exporter's source names in a string, or the dynamo exporter's calls."""
    torch_onnx, onnxscript = (
        Path(importlib.util.find_spec(name).origin).parent for name in ("torch.onnx", "onnxscript")
    )
    patterns = {
        torch_onnx / "_internal/torchscript_exporter": r'"(?:onnx::)?(\w+)"',
        torch_onnx / "_internal/exporter/_torchlib": r"\bop\d*\.(\w+)\(",
        onnxscript / "function_libs/torch_lib": r"\bop\d*\.(\w+)\(",
    }
    named = {
        name
        for folder, pattern in patterns.items()
        for file in folder.rglob("*.py")
        for name in re.findall(pattern, file.read_text(encoding="utf-8"))
    }
    return named & {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}


def collect():
    with warnings.catch_warnings(action="ignore"):
        cases = node.collect_testcases(None)
    ops = exported_ops()
    return [case for case in cases if {each.op_type for each in nodes_of(case.model)} <= ops]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def as_torch(value):
    if value is None or isinstance(value, list):
        return value and list(map(as_torch, value))
    return from_array(as_array(value))


def as_exported(model, inputs):
    """The model with one input, whose sizes are dynamic, and the others stored."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    graph, kept = model.graph, []
    for index, (info, value) in enumerate(zip(graph.input, inputs, strict=True)):
        if index and info.type.HasField("tensor_type"):
            graph.initializer.append(numpy_helper.from_array(as_array(value), info.name))
            continue
        kept.append(value)
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if dim.dim_value and len(info.type.tensor_type.shape.dim) > 1:
                dim.dim_param = f"size{axis}"
    return model, kept


def compare(got, expected, case):
    if isinstance(expected, list):
        assert len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            compare(*pair, case)
    elif expected is None:
        assert got is None
    elif expected.is_floating_point():
        assert got.dtype == expected.dtype, f"{got.dtype} instead of {expected.dtype}"
        rtol = max(case.rtol, 2**-6) if expected.dtype == torch.bfloat16 else case.rtol  # as ONNX's own runner does
        torch.testing.assert_close(got.double(), expected.double(), rtol=rtol, atol=case.atol, equal_nan=True)
    else:
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


def runtime_that_agrees(model, args, got):
    """The runtime that `convert` would verify against, if it gives these results within unjit's tolerance."""
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, path := Path(scratch, "model.onnx"))
        runtime = OnnxModel(path)
    return None if Comparison(Tolerance()).compare(got, runtime(*args), "").differences else runtime.executor


def run(case, exported):
    """The outcome, and why. `as the runtime` misses the published values, but would be verified. It is no pass."""
    try:
        for inputs, outputs in case.data_sets:
            model, inputs = as_exported(case.model, inputs) if exported else (case.model, inputs)
            program = read_program(model)
            if any(each.op_type in RANDOM for each in nodes_of(model)):
                return "refused", "it draws random numbers, so that convert cannot verify it"
            lint(program)
            args = tuple(map(as_torch, inputs))
            with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), warnings.catch_warnings(action="ignore"):
                made = build(program, Options(), [Example(Call("forward", args), "")], Path(scratch))
                got = load_model(made.folder)(*args)
            try:
                compare(list(got) if len(outputs) > 1 else [got], list(map(as_torch, outputs)), case)
            except AssertionError as difference:
                if runtime := runtime_that_agrees(model, args, got):
                    return "as the runtime", f"{runtime}: {' '.join(str(difference).split())[:200]}"
                raise
    except UnsupportedError as error:
        return "refused", error.details[0]
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "wrong", f"{Path(place.filename).name}:{place.lineno}: {' '.join(repr(error).split())[:300]}"
    return "passed", ""


def main(pattern=""):
    cases = [case for case in collect() if re.search(pattern, case.name)]
    counts = {False: Counter(), True: Counter()}
    for case in cases:
        for exported, count in counts.items():
            outcome, reason = run(case, exported)
            count[outcome] += 1
            if reason:
                print(outcome, case.name + " (as exported)" * exported, reason, sep="  ", flush=True)
    print(f"{len(cases)} cases for {len(exported_ops())} ops, of onnx {onnx.__version__}")
    for exported, count in counts.items():
        share = f"{count['passed']} passed ({count['passed'] / len(cases):.1%})"
        others = (f"{count[outcome]} {outcome}" for outcome in ("refused", "as the runtime", "wrong"))
        print("as exported: " if exported else "as published:", ", ".join([share, *others]))
    return any(count["wrong"] or count["passed"] < 0.95 * len(cases) for count in counts.values())


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
