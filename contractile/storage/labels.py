"""Moved to ``outputs.output_labels``."""

from contractile.storage.outputs.output_labels import LabelledPath

__all__ = ["LabelledPath"]
