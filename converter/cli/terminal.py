"""Progress, errors and exit statuses. Results go to standard output, and all else to standard error."""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer
from rich.console import Console
from rich.text import Text

from unjit.converter.errors import UnjitError, place_of_bug
from unjit.converter.results import as_json


def show(*lines: Text, stderr: bool = False) -> None:
    console = Console(stderr=stderr, soft_wrap=True)
    for line in lines:
        # Names come from the file, and must not be able to send the terminal commands.
        encodable = line.plain.encode(console.encoding, "replace").decode(console.encoding)
        line.plain = "".join(char if char.isprintable() else "?" for char in encodable)
        console.print(line)


def show_json(result: Any) -> None:
    print(json.dumps(as_json(result), indent=2))


@contextmanager
def working(*, json: bool) -> Iterator[Callable[[str], None]]:
    """Show each step while it runs, and turn any failure into a short message and its exit status."""
    try:
        # The model may print, and standard output is for the result.
        with redirect_stdout(sys.stderr), Console(stderr=True).status("Starting") as status:
            yield lambda step: status.update(Text(step))
    except KeyboardInterrupt:
        show(Text("interrupted"), stderr=True)
        raise typer.Exit(130) from None
    except Exception as failure:
        error = failure if isinstance(failure, UnjitError) else _bug(failure)
        if os.environ.get("UNJIT_TRACEBACK"):
            traceback.print_exc()
        if json:
            show_json({"error": error.message, "details": error.details, "exit_status": error.exit_status})
        details = (Text(f"  {detail}") for detail in error.details)
        show(Text.assemble(("error: ", "bold red"), error.message), *details, stderr=True)
        raise typer.Exit(error.exit_status) from None


def _bug(failure: Exception) -> UnjitError:
    return UnjitError(
        f"a bug in unjit: {type(failure).__name__}: {str(failure).strip().partition(chr(10))[0]}",
        place_of_bug(failure),
        "Nothing was replaced. Set UNJIT_TRACEBACK=1 to see the full call stack, and please report it.",
    )
