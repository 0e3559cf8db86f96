"""report.json: what was converted, how, and with what verdict. Its checksums tell an untouched result from others."""

from __future__ import annotations

import hashlib
import json
import platform
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

from converter.errors import InputError
from converter.results import Conversion, Options, as_json
from converter.wording import listed

FORMAT = 1
NAME = "report.json"
_LITTER = {"__pycache__", ".DS_Store", ".ruff_cache", ".mypy_cache"}  # what merely using a folder leaves in it


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_report(folder: Path, conversion: Conversion, *, source_hash: str, methods: list[str]) -> None:
    """Write it last, since it lists the other files. Their sizes are also filled into `conversion`."""
    files = {name: _fingerprint(path) for name, path in _files(folder).items()}
    conversion.files = {name: fingerprint["bytes"] for name, fingerprint in files.items()}
    report = {
        "format": FORMAT,
        "versions": {"unjit": version("unjit"), "torch": version("torch"), "python": platform.python_version()},
        "source": {"name": conversion.source.name, "sha256": source_hash, "methods": methods},
        "options": conversion.options,
        "ops": {"before": conversion.ops_before, "after": conversion.ops_after},
        "passes": conversion.passes,
        "verdict": conversion.verdict,
        "targets": conversion.targets,
        "notes": conversion.notes,
        "files": files,
    }
    (folder / NAME).write_text(json.dumps(as_json(report), indent=2) + "\n")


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
            self.source_hash: str = data["source"]["sha256"]
            self.methods: list[str] = list(data["source"]["methods"])
            self.files: dict[str, Any] = dict(data["files"])
        except OSError as error:
            raise InputError(f"{folder} is not a folder that unjit wrote: {NAME}: {error.strerror}") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{folder} is not a folder that unjit wrote: its {NAME} is something else") from error


def foreign_changes(folder: Path) -> str | None:
    """What replacing the folder would lose, if anything."""
    if not folder.is_dir():
        return "it is a file"
    try:
        files = _files(folder)
        recorded = Report(folder).files if any(folder.iterdir()) else {}
        if added := sorted(files.keys() - recorded.keys()):
            return f"it holds files that unjit did not write: {listed(added)}"
        edited = [name for name, path in files.items() if path.is_symlink() or _fingerprint(path) != recorded[name]]
    except InputError:
        return "it holds files that unjit did not write"
    except OSError as error:
        return f"it cannot be read ({error.strerror})"
    return f"{listed(edited)} {'has' if len(edited) == 1 else 'have'} been changed" if edited else None


def _files(folder: Path) -> dict[str, Path]:
    paths = {path.relative_to(folder): path for path in sorted(folder.rglob("*"))}
    return {
        name.as_posix(): path
        for name, path in paths.items()
        if (path.is_symlink() or not path.is_dir()) and name != Path(NAME) and _LITTER.isdisjoint(name.parts)
    }


def _fingerprint(path: Path) -> dict[str, Any]:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            crc = zlib.crc32(chunk, crc)
        return {"bytes": file.tell(), "crc32": f"{crc:08x}"}
