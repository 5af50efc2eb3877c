"""Moved to ``opening``."""

from contractile.storage.opening import Path

__all__ = ["Path"]
