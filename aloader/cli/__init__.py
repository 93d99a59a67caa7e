"""The ``aloader`` command. Its commands, flags and JSON are public, and these modules are not."""

from aloader.cli.running import main

__all__ = ["main"]
