"""Moved to ``input_changes``."""

from contractile.storage.input_changes import Inputs, is_opaque, unchanged

__all__ = ["Inputs", "is_opaque", "unchanged"]
