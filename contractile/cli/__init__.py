"""The ``contractile`` command: the library's engine, for batch scripts."""

from contractile.cli.job import main

__all__ = ["main"]
