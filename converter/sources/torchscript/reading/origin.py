"""Tell a method that was compiled from source from one that a trace recorded."""

from __future__ import annotations

from bisect import bisect_left

from unjit.converter.sources.torchscript.reading.unit import Function


def is_scripted(function: Function) -> bool:
    """A branch shows it. Otherwise the debug records do: only those of compiled code name a file."""
    if function.is_scripted is None:
        function.is_scripted = function.graph.has("prim::If") or _names_a_file(function)
    return function.is_scripted


def _names_a_file(function: Function) -> bool:
    archive, tree = function.unit.archive, function.tree
    name = f"code/{function.package.replace('.', '/')}.py.debug_pkl"
    if name not in archive.records:
        return True
    if b"def " not in archive.read(name):  # which is quicker than unpickling the stacks of a trace
        return False
    lines = archive.code[function.package].split("\n")
    start, end = (sum(len(line) + 1 for line in lines[:count]) for count in (tree.lineno, tree.body[-1].lineno))
    try:
        records = archive.unpickle(name)
        has_table = records[0] == "FORMAT_WITH_STRING_TABLE"
        strings, records = records[1:] if has_table else ((), records)
        offsets = [record[0] for record in records]
        for _, ((text, file, _), *_), *_ in records[bisect_left(offsets, start) : bisect_left(offsets, end)]:
            if text:
                return bool(strings[file] if has_table else file)
    except (TypeError, ValueError, LookupError):  # the model does not depend on these records
        return True
    return False
