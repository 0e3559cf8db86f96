"""Find the ops that read or write files."""

from __future__ import annotations

import re

_TOUCHES_FILES = re.compile(
    r"aten::(save|from_file)|(image|torchaudio\w*|video_reader|debugprims)::\w*(file|load|save|info)\w*"
)
_STRING_OR_NAME = re.compile(
    r'"(?:[^"\\\n]|\\.)*"|^(?:class|def) (\w+)|\b(?:torch|ops[\s\\]*\.[\s\\]*(\w+))[\s\\]*\.[\s\\]*(\w+)', re.MULTILINE
)


def touches_files(op: str) -> bool:
    return bool(_TOUCHES_FILES.fullmatch(op))


def file_ops_in(text: str) -> list[tuple[str, str]]:
    """In the text of a TorchScript archive. Each comes with the class or function in which it stands."""
    found, place = [], ""
    for defined, space, name in _STRING_OR_NAME.findall(text) if re.search("save|file|load|info", text) else ():
        place = defined or place
        if name and touches_files(op := f"{space or 'aten'}::{name}"):
            found.append((op, place))
    return found
