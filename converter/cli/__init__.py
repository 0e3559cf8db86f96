"""The `unjit` command. Nothing here imports torch until a command needs it."""

from unjit.converter.cli.commands import main

__all__ = ["main"]
