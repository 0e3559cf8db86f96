"""Results as a person reads them: the verdict, its evidence, what it does not cover, the next step."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from unjit.converter.results import Conversion, Export, Fault, Inspection, Verdict
from unjit.converter.targets.results import Calibration, TargetResult
from unjit.converter.wording import counted, in_units, listed

_TREE_ROWS, _MOST_SIZES, _ENOUGH_HELD_OUT = 60, 4, 4
_RUNNERS = {
    "its text, as Python": "the file's own text, run as Python, since this torch cannot load TorchScript",
    "onnxruntime": "onnxruntime",
    "onnxruntime at the roundings": "onnxruntime, step by step, since a tiny error can change how a value is rounded",
    "onnxruntime at the layers": "onnxruntime, layer by layer, since some layers amplify a tiny error",
    "onnx.reference": "ONNX's reference evaluator, since onnxruntime cannot run this file",
}


def of_conversion(result: Conversion) -> Iterator[Text]:
    verdict, folder = result.verdict, result.folder
    if verdict is None or verdict:
        yield Text.assemble(f"Converted {result.source} to {folder}/ in {result.seconds:.1f} s: ", outcome(verdict))
    else:
        yield Text.assemble(f"Could not convert {result.source}: ", outcome(verdict))
    if result.assumed:
        yield row("assumed", f"{result.assumed}, since no input was given", "yellow")
    if verdict is not None:
        yield from evidence(verdict)
    if result.passes:
        passes = ", ".join(f"{name} {count:,}" for name, count in result.passes.items())
        yield row("simplified", f"{counted(result.ops_before, 'op')} to {result.ops_after:,}: {passes}")
    wrote = [
        f"model.py ({counted(result.classes, 'class')}, {counted(result.lines, 'line')})",
        f"weights.safetensors ({in_units(result.files['weights.safetensors'])})",
    ]
    wrote.append("report.html")
    if extra := sum(name.startswith("extra/") for name in result.files):
        wrote.append(f"extra/ ({counted(extra, 'file')})")
    yield row("wrote", ", ".join(wrote))
    if result.stores_examples:
        holders = "reference.pt and the .raw files hold" if any(result.targets) else "reference.pt holds"
        yield row("stored", f"{holders} the values of your examples, so take care who gets the folder")
    yield from (row("note", note, "yellow") for note in result.notes)
    for target in result.targets:
        yield from of_target(target)
    for target in result.kept:
        at = f", verified at {target.checked[0]}" if target.checked else ""
        yield row(target.name, f"kept from the earlier conversion{at} ({target.precision})")
    if verdict is None:
        yield Text(f"Verify it with: {shlex.join(['unjit', 'check', str(folder), str(result.source)])}")
    elif verdict:
        yield Text(f"Check it again with: {shlex.join(['python', str(folder / 'check.py')])}")
    else:
        yield Text(f"The result that differs is in {folder}/. Do not use it as it is.")
        yield from map(Text, result.advice)


def of_export(result: Export) -> Iterator[Text]:
    written = [target.name for target in result.targets if target]
    if written:
        yield Text(f"Exported {result.folder}/model.py to {listed(written, 8)} in {result.seconds:.1f} s")
    else:
        yield Text(f"Could not export {result.folder}/model.py. Nothing was changed.")
    for target in result.targets:
        yield from of_target(target)
    yield from (row(target.name, f"kept as it was ({target.precision})") for target in result.kept)
    if result.stores_examples and written:
        yield row("stored", "the .raw files hold the values of your examples, so take care who gets the folder")
    yield from (row("note", note, "yellow") for note in result.notes)


def of_recording(verdict: Verdict, folder: Path) -> Iterator[Text]:
    if verdict:
        yield Text(f"Recorded the results of {folder}/model.py in reference.pt")
    else:
        yield Text(f"Recorded nothing, since {folder}/model.py gives other results on each run", "bold red")
    yield from evidence(verdict)
    if verdict:
        yield Text(f"Check later changes with: {shlex.join(['unjit', 'check', str(folder)])}")


def of_target(target: TargetResult) -> Iterator[Text]:
    if not target:
        yield row(target.name, f"{target.status}: {target.problems[0]}", "bold red")
        yield from (row("", problem) for problem in target.problems[1:])
        return
    if target.error is None or target.milliseconds is None:
        yield row(target.name, f"not verified, {target.precision}", "bold yellow")
    else:
        yield _verified(target)
        beside = f", and the source takes {target.source_milliseconds:,.2f} ms" if target.source_milliseconds else ""
        yield row("", f"a call takes {target.milliseconds:,.2f} ms on this computer{beside}")
    if target.calibration:
        yield from (row("", line) for line in _calibrated(target, target.calibration))
    raws = [name for name in target.files if name.endswith(".raw")]
    others = [name for name in target.files if name not in raws]
    yield row("", f"wrote {', '.join(others)}" + f", and the example in {counted(len(raws), '.raw file')}" * bool(raws))
    if free := [f"{port.name} [{', '.join(map(str, port.shape))}]" for port in target.inputs if port.example]:
        yield row("", f"it has free sizes: {listed(free, 3)}")
    if nnapi := target.nnapi:
        level = f"feature level {nnapi.level}" if nnapi.level else f"not usable, because of {listed(nnapi.obstacles)}"
        relaxed = "fit float16" if nnapi.fits_float16 else "exceed float16, so do not relax the precision"
        yield row("", f"NNAPI, by a static check: {level}; its values {relaxed}")
    if (defaults := target.defaults) is not None:
        error = f"{defaults.error:.1%}" if target.measure == "rms" else closeness(defaults.error, defaults.tolerance)
        yield row("", f"{defaults.how}: {'error' if defaults else 'too inexact, with an error of'} {error}")
    if target.name == "ncnn" and target.precision == "fp32":
        yield row("", "it runs in float32, on the CPU; --precision fp16 lets it use float16 and Vulkan")
    yield from (row("", note) for note in target.notes)
    yield from duties(target)


def _calibrated(target: TargetResult, facts: Calibration) -> Iterator[str]:
    yield f"calibrated on {counted(facts.examples, 'example')}, with {len(facts.held_out)} more kept for the verdict"
    if len(facts.held_out) < _ENOUGH_HELD_OUT:
        yield "so few examples say little about the error on other inputs: give about a hundred"
    if facts.bytes and facts.float32_bytes:
        size = f"{in_units(facts.bytes)}, which is {facts.bytes / facts.float32_bytes:.2f} of the size in float32"
        speed = facts.float32_milliseconds and target.milliseconds and facts.float32_milliseconds / target.milliseconds
        yield size + (f", and {speed:.1f} times as fast here" if speed else "")
    yield f"most of the error comes from {', '.join(f'{name} ({cost:.1%})' for name, cost in facts.costs.items())}"
    if facts.floats:
        yield f"for accuracy, these layers stay in floats: {listed(facts.floats, 12)}"


def duties(target: TargetResult) -> Iterator[Text]:
    yield from (row("", f"an app must {duty}") for duty in target.duties)


def _verified(target: TargetResult) -> Text:
    error = f"error {closeness(target.error, target.tolerance)}" if target.error else "no error"
    if target.measure == "rms":
        error = f"an average error of {target.error:.1%}, where {target.tolerance:.1%} is allowed"
    sizes = " and ".join(list(dict.fromkeys(target.checked))[:_MOST_SIZES]) + " and more" * (
        len(set(target.checked)) > _MOST_SIZES
    )
    return row(target.name, f"verified at {sizes}: {error} ({target.precision})", "bold green")


def of_check(verdict: Verdict, folder: Path, source: Path | None) -> Iterator[Text]:
    yield Text.assemble(f"Checked {folder}/ against {source or 'its recorded results'}: ", outcome(verdict))
    yield from evidence(verdict)
    for target in verdict.targets:
        if target.status == "verified":
            yield _verified(target)
        elif target.status != "failed":
            yield row(target.name, f"not run, since {'. '.join(target.problems)}", "yellow")
    failed = [target for target in verdict.targets if target.status == "failed"]
    is_changed = len(verdict.differences) > sum(len(target.problems) for target in failed)
    if failed and not is_changed:
        flags = [word for target in failed for word in ("--to", target.name)]
        yield Text(
            f"To write them again from model.py: {shlex.join(['unjit', 'export', str(folder), *flags, '--force'])}"
        )
    if source is None and is_changed:
        yield Text(
            f"If you changed it on purpose, record its new results: {shlex.join(['unjit', 'record', str(folder)])}"
        )
        yield Text(
            f"Otherwise, find the first module that differs: {shlex.join(['unjit', 'check', str(folder), 'SOURCE'])}"
        )


def outcome(verdict: Verdict | None) -> tuple[str, str]:
    if verdict is None:
        return "not verified", "bold yellow"
    if not verdict:
        return "the results differ", "bold red"
    if verdict.tolerance is None:
        return "identical, bit for bit", "bold green"
    return "equal within tolerance", "bold green"


def evidence(verdict: Verdict) -> Iterator[Text]:
    yield from (row("differs", difference, "red") for difference in verdict.differences)
    if verdict.fault:
        yield from _fault(verdict.fault)
    if verdict:
        for method, calls in verdict.checked.items():
            sizes = list(dict.fromkeys(calls))
            at = (
                ""
                if sizes == ["()"]
                else f" at {' and '.join(sizes[:_MOST_SIZES])}" + " and more" * (len(sizes) > _MOST_SIZES)
            )
            yield row("checked", f"{method}, on {counted(len(calls), 'call')}{' in a row' * (len(calls) > 1)}{at}")
    if verdict and verdict.executor == "optimising":
        yield row(
            "executor", f"agrees with the {verdict.executor} executor; the plain one gives other results, or none"
        )
    if verdict.executor in _RUNNERS:
        yield row("against", _RUNNERS[verdict.executor])
    if verdict.tolerance and (verdict or verdict.error):
        yield row("error", closeness(verdict.error, verdict.bound) if verdict.error else "none")
    gaps = [f"{name} (no example)" for name in verdict.methods_not_run]
    if lines := verdict.branches_not_run:
        places = f"{'line' if len(lines) == 1 else 'lines'} {listed(list(map(str, lines)), 8)} of model.py"
        gaps.append(f"{len(lines)} of {counted(verdict.branches, 'branch')} ({places})")
    if gaps:
        yield row("not checked", ", ".join(gaps), "yellow")
    yield from (row("warning", warning, "yellow") for warning in verdict.warnings)


def closeness(error: float | None, bound: float | None) -> str:
    return f"{error:.1e} of a channel's magnitude, where {bound:.1e} is allowed"


def _fault(fault: Fault) -> Iterator[Text]:
    line = f", line {fault.line} of model.py" if fault.line else ""
    yield row("first at", f"{fault.module or 'the model itself'} ({fault.class_name}){line}", "red")
    yield row("", fault.difference)
    if fault.layers:
        rows = [(layer.module or "(model)", str(layer.line or ""), f"{layer.error:.2g}") for layer in fault.layers]
        yield from (row("", line) for line in _table([("output of", "line", "error"), *rows], left=1))


def of_inspection(result: Inspection) -> Iterator[Text]:
    yield Text(f"{result.path}: {result.kind}, {in_units(result.size)}", "bold")
    yield from (row("method", signature) for signature in result.methods)
    for method, inputs in result.recorded_inputs.items():
        yield row(
            "declares" if not result.kind.startswith("TorchScript") else "traced with", f"{method}({', '.join(inputs)})"
        )
    if result.extra_files:
        yield row("extra files", listed(result.extra_files, 10))
    ops = ", ".join(f"{name.removeprefix('aten::')} {count:,}" for name, count in result.ops.items())
    yield row("ops", ops or "none")
    yield from (row("blocked by", obstacle, "red") for obstacle in result.obstacles)
    for name, lines in result.blockers.items():
        yield row(name, "blocked by:", "red") if lines else row(name, "nothing blocks it", "green")
        yield from (row("", line) for line in lines)
    if result.modules:
        yield Text()
        yield from (Text(f"  {line}") for line in _tree(result))
        yield Text()
    yield from map(Text, result.notes)


def _tree(result: Inspection) -> list[str]:
    """The modules, as deep as fits on a screen or two."""
    depths = [len(module.path.split(".")) if module.path else 0 for module in result.modules]
    deepest = max(depth for depth in {1, *depths} if depth <= 1 or sum(d <= depth for d in depths) <= _TREE_ROWS)
    rows = [("module", "class", "output", "parameters", "FLOPs")]
    for module, depth in zip(result.modules, depths, strict=True):
        if depth <= deepest:
            name = "  " * depth + (module.path.rpartition(".")[2] or "(model)")
            flops = in_units(module.flops, "") if module.flops else ""
            rows.append((name, module.class_name, module.output or "", f"{module.parameters:,}", flops))
    ran = any(module.output for module in result.modules)
    lines = _table(rows, left=3) if ran else _table([(cells[0], cells[1], cells[3]) for cells in rows], left=2)
    hidden = len(result.modules) - len(rows) + 1
    return lines + [f"and {counted(hidden, 'deeper module')}, which --json lists"] * bool(hidden)


def row(label: str, text: str, style: str = "dim") -> Text:
    return Text.assemble("  ", (f"{label:<13}", style), text)


def _table(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """Aligned columns: the first `left` of them to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust if index < left else str.rjust for index in range(len(widths))]
    lines = ("  ".join(map(lambda align, cell, width: align(cell, width), aligns, cells, widths)) for cells in rows)
    return [line.rstrip() for line in lines]
