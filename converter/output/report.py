"""report.json: what was converted, how, and with what verdict. Its checksums tell an untouched result from others."""

from __future__ import annotations

import hashlib
import json
import platform
import zlib
from collections.abc import Collection, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from unjit.converter.errors import InputError
from unjit.converter.output import page
from unjit.converter.results import Conversion, ModuleSummary, Options, as_json
from unjit.converter.sources.interface import Source
from unjit.converter.targets import TARGETS
from unjit.converter.targets.results import TargetResult
from unjit.converter.wording import listed

FORMAT = 1
NAME = "report.json"
_LITTER = {"__pycache__", ".DS_Store", ".ruff_cache", ".mypy_cache"}  # what merely using a folder leaves in it


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_report(
    folder: Path,
    conversion: Conversion,
    *,
    source_hash: str,
    source: Source,
    modules: list[ModuleSummary],
    sizes_given: int,
) -> None:
    """Write it and its page last, since they list the other files. Their sizes are also filled into `conversion`."""
    files = {name: fingerprint(path) for name, path in entries(folder).items() if path.is_file()}
    report = {
        "format": FORMAT,
        "versions": {"unjit": version("unjit"), "torch": version("torch"), "python": platform.python_version()},
        "source": {"name": conversion.source.name, "sha256": source_hash, "methods": list(source.methods)},
        "ports": _ports(source),
        "options": conversion.options,
        "ops": {"before": conversion.ops_before, "after": conversion.ops_after},
        "passes": conversion.passes,
        "verdict": conversion.verdict,
        "targets": [*conversion.targets, *conversion.kept],
        "notes": conversion.notes,
        "assumed": conversion.assumed,
        "sizes_given": sizes_given,
        "modules": modules,
        "files": files,
    }
    _write(folder, as_json(report), with_page=True)
    conversion.files = {name: found["bytes"] for name, found in Report(folder).files.items()}


def _ports(source: Source) -> dict[str, list[str]] | None:
    if source.port_names is None:
        return None
    parameters = [each.name for each in source.methods["forward"].parameters]
    return {"parameters": parameters, "inputs": source.port_names[0], "outputs": source.port_names[1]}


def _write(folder: Path, report: dict[str, Any], *, with_page: bool) -> None:
    if with_page:
        (folder / page.NAME).write_bytes(page.page_of_report(report))
        report["files"][page.NAME] = fingerprint(folder / page.NAME)
    report["files"] = dict(sorted(report["files"].items()))
    (new := folder / f"{NAME}.new").write_text(json.dumps(report, indent=2) + "\n")
    new.replace(folder / NAME)


def amend_report(folder: Path, *, written: Iterable[str], removed: Collection[str] = (), **fields: Any) -> None:
    """Note the files that unjit has just written. Those that the user has changed still show as changed."""
    report = json.loads((folder / NAME).read_bytes()) | as_json(fields)
    files = report["files"] | {name: fingerprint(folder / name) for name in written}
    report["files"] = {name: found for name, found in files.items() if name not in removed}
    is_intact = (folder / page.NAME).is_file() and fingerprint(folder / page.NAME) == files.get(page.NAME)
    _write(folder, report, with_page=is_intact)


class Report:
    """The parts of a report that a later command needs."""

    def __init__(self, folder: Path) -> None:
        try:
            data = json.loads((folder / NAME).read_bytes())
            if data["format"] != FORMAT:
                raise InputError(f"{folder} has format {data['format']}, and this unjit reads format {FORMAT}")
            options: dict[str, Any] = {
                key: tuple(item) if isinstance(item, list) else item for key, item in data["options"].items()
            }
            self.options = Options(**options)
            self.version: str = data["versions"]["unjit"]
            self.source_hash: str = data["source"]["sha256"]
            self.methods: list[str] = list(data["source"]["methods"])
            ports = data.get("ports") or dict.fromkeys(("parameters", "inputs", "outputs"), ())
            self.parameters, *self.ports = (list(map(str, ports[key])) for key in ("parameters", "inputs", "outputs"))
            self.sizes_given = max(int(data.get("sizes_given", 1)), 1)  # among the first calls of `forward`
            self.files: dict[str, Any] = dict(data["files"])
            self.targets = list(map(TargetResult.from_json, data["targets"]))
            for target in self.targets:
                if target.name not in TARGETS or any(Path(name).name != name for name in target.files):
                    raise ValueError(target.name)
        except OSError as error:
            raise InputError(f"{folder} is not a folder that unjit wrote: {NAME}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{folder} is not a folder that unjit wrote: its {NAME} is not unjit's report") from error


def foreign_changes(folder: Path) -> str | None:
    """What replacing the folder would lose, if anything."""
    if not folder.is_dir():
        return "it is a file"
    try:
        files = entries(folder)
        recorded = Report(folder).files if any(folder.iterdir()) else {}
        if added := sorted(files.keys() - recorded.keys()):
            return f"it holds files that unjit did not write: {listed(added)}"
        edited = sorted(files.keys() - untouched(folder))
    except InputError:
        return "it holds files that unjit did not write"
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
    return f"{listed(edited)} {'has' if len(edited) == 1 else 'have'} been changed" if edited else None


def untouched(folder: Path) -> set[str]:
    """The files that unjit wrote into the folder, and that are still as it wrote them."""
    try:
        recorded = Report(folder).files
    except InputError:
        return set()
    own = {name: path for name, path in entries(folder).items() if name in recorded and not path.is_symlink()}
    return {name for name, path in own.items() if path.is_file() and fingerprint(path) == recorded[name]}


def entries(folder: Path) -> dict[str, Path]:
    """Its files, links and empty folders by their paths, without the report and without caches."""
    paths = {path.relative_to(folder): path for path in sorted(folder.rglob("*"))}
    parents = {name.parent for name in paths}
    return {
        name.as_posix(): path
        for name, path in paths.items()
        if name not in parents and name != Path(NAME) and _LITTER.isdisjoint(name.parts)
    }


def fingerprint(path: Path) -> dict[str, Any]:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
        return {"bytes": file.tell(), "crc32": f"{crc:08x}"}
