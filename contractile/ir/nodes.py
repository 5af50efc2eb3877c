"""Moved to ``ir.ops``."""

from contractile.ir import Concat, Node, Pick, Positions, View

__all__ = ["Concat", "Node", "Pick", "Positions", "View"]
