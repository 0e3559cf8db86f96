"""One self-contained HTML page about a model: from a folder's report, or from an inspection."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from unjit.converter.errors import InputError
from unjit.converter.output.page_template import MARK, TEMPLATE
from unjit.converter.results import Inspection, as_json
from unjit.converter.wording import counted, in_units

NAME = "report.html"
_BARS, _OPEN_ROWS = 20, 60
Json = Mapping[str, Any]
Fact = tuple[str, str, str]  # a label, its text, and the class that colours it


class Plot(NamedTuple):
    title: str
    caption: str
    bars: list[tuple[str, float, str]]  # each label, its length in percent, and its value as text


def page_of_report(report: Json) -> bytes:
    verdict, ops, targets = report["verdict"], report["ops"], report["targets"]
    plots = [*_time_plot(report["modules"]), *_fault_plot(verdict), *_int8_plots(targets)]
    return _rendered(
        name=report["source"]["name"],
        facts=[*_verdict_facts(verdict), *(("note", note, "") for note in report["notes"])],
        targets=[_target(target, report["files"]) for target in targets],
        plots=plots,
        rows=_rows(report["modules"]),
        passes=_passes(report["passes"]),
        passes_caption=f"The source has {counted(ops['before'], 'op')}, and the passes left {ops['after']:,}.",
    )


def page_of_inspection(found: Inspection) -> bytes:
    modules = as_json(found.modules)
    facts = [
        ("file", f"{found.kind}, {in_units(found.size)}", ""),
        *(("method", signature, "") for signature in found.methods),
        *(("input", f"{method}({', '.join(specs)})", "") for method, specs in found.recorded_inputs.items()),
        *(("blocked by", obstacle, "bad") for obstacle in found.obstacles),
        *(("note", note, "") for note in found.notes),
    ]
    return _rendered(
        name=found.path.name,
        facts=facts,
        blockers=found.blockers,
        plots=list(_time_plot(modules)),
        rows=_rows(modules),
        passes=None if found.passes is None else _passes(found.passes),
        passes_caption="A conversion with the default options would make these rewrites."
        if found.passes
        else "A conversion with the default options would rewrite nothing.",
        ops=", ".join(f"{name.removeprefix('aten::')} {count:,}" for name, count in found.ops.items()),
    )


def require_place_for_a_page(path: Path) -> None:
    """Only an earlier page is replaced, so that a slip such as `--html model.pt` loses nothing."""
    try:
        with path.open("rb") as file:
            start = file.read(len(MARK))
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    if start not in (b"", MARK.encode()):
        raise InputError(f"{path} is in the way: it is not a page that unjit wrote", "Give --html another name.")


def _rendered(**values: Any) -> bytes:
    template = jinja2.Template(TEMPLATE, autoescape=True, trim_blocks=True)
    return template.render({"blockers": {}} | values).encode(errors="backslashreplace")


def _verdict_facts(verdict: Json | None) -> Iterator[Fact]:
    if verdict is None:
        yield "model.py", "was not verified", "bad"
        return
    how = (
        "is equal to the source within tolerance" if verdict["tolerance"] else "is identical to the source, bit for bit"
    )
    yield (
        ("model.py", f"as converted, {how}", "good")
        if verdict["agrees"]
        else ("model.py", "differs from the source", "bad")
    )
    for method, calls in verdict["checked"].items():
        yield "checked", f"{method}, at {' and '.join(dict.fromkeys(calls))}", ""
    yield from (("differs", line, "") for line in verdict["differences"])
    yield from (("not checked", f"the method {name}, which had no example", "") for name in verdict["methods_not_run"])
    if lines := verdict["branches_not_run"]:
        yield "not checked", f"the branches at these lines of model.py: {', '.join(map(str, lines))}", ""
    yield from (("warning", warning, "") for warning in verdict["warnings"])


def _target(target: Json, files: Json) -> dict[str, Any]:
    size = sum(files[name]["bytes"] for name in target["files"] if name.startswith("model.") and name in files)
    lines = [*target["problems"], *target["notes"], *(f"an app must {duty}" for duty in target.get("duties", ()))]
    if target["status"] == "verified":
        form = ".1%" if target.get("measure") == "rms" else ".1e"
        lines.insert(0, f"error {target['error']:{form}}, where {target['tolerance']:{form}} is allowed")
    if floats := (target.get("calibration") or {}).get("floats"):
        lines.append(f"for accuracy, these layers stay in floats: {', '.join(floats)}")
    if target.get("edition"):
        lines.append("it was exported after model.py or its weights were changed")
    time, source_time = (target[key] and f"{target[key]:,.2f} ms" for key in ("milliseconds", "source_milliseconds"))
    return {
        **target,
        "lines": lines,
        "size": in_units(size) if size else "",
        "time": time or "",
        "source_time": source_time or "",
    }


def _rows(modules: Sequence[Json]) -> list[dict[str, Any]]:
    """The tree is open as deep as fits on a screen or two."""
    depths = [module["path"].count(".") + 1 if module["path"] else 0 for module in modules]
    shown = max((depth for depth in set(depths) if sum(each <= depth for each in depths) <= _OPEN_ROWS), default=0)
    rows = []
    parents: list[int] = []
    for module, depth, following in zip(modules, depths, [*depths[1:], 0], strict=False):
        parents += [depth] * (following > depth)
        closes = sum(parent >= following for parent in parents)
        del parents[len(parents) - closes :]
        rows.append(
            {
                "name": module["path"].rpartition(".")[2] or "(model)",
                "class_name": module["class_name"],
                "output": module["output"] or "",
                "parameters": f"{module['parameters']:,}" if module["parameters"] else "",
                "flops": in_units(module["flops"], "") if module["flops"] else "",
                "depth": depth,
                "has_children": following > depth,
                "is_open": depth < max(shown, 1),
                "closes": closes,
            }
        )
    return rows


def _passes(counts: Mapping[str, int]) -> list[tuple[str, str, str]]:
    from unjit.passes.pipeline import purpose_of  # only now, since it imports torch

    return [(name, f"{count:,}", purpose_of(name)) for name, count in counts.items()]


def _bars(values: Sequence[tuple[str, float]], form: str) -> list[tuple[str, float, str]]:
    most = max((value for _, value in values if math.isfinite(value)), default=0) or 1
    return [(name or "(model)", round(100 * min(1, value / most), 1), form.format(value)) for name, value in values]


def _time_plot(modules: Sequence[Json]) -> Iterator[Plot]:
    if times := [(module["path"], module["milliseconds"]) for module in modules if module["milliseconds"]]:
        slowest = sorted(times, key=lambda each: -each[1])[:_BARS]
        caption = (
            f"The {counted(len(slowest), 'module')} that take longest in torch, each without its children. "
            f"Timed one by one, which is slow, all modules take {sum(time for _, time in times):,.2f} ms together."
        )
        yield Plot("Time by layer", caption, _bars(slowest, "{:,.2f} ms"))


def _fault_plot(verdict: Json | None) -> Iterator[Plot]:
    if verdict and (fault := verdict["fault"]) and fault["layers"]:
        errors = [(layer["module"], float(layer["error"])) for layer in fault["layers"]]
        caption = f"The results first differ at {fault['module'] or 'the model itself'}: {fault['difference']}"
        yield Plot("Error by layer", caption, _bars(errors, "{:.2g}"))


def _int8_plots(targets: Sequence[Json]) -> Iterator[Plot]:
    for target in (each for each in targets if each.get("calibration")):
        costs = [(name, float(cost)) for name, cost in target["calibration"]["costs"].items()]
        caption = "The int8 layers that cause the most error, with an estimate of the error that each causes alone."
        yield Plot(f"Error by layer in {target['name']}", caption, _bars(costs, "{:.2%}"))
