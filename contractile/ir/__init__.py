"""The one representation of a program: its nodes, their rewrites and their digest."""

from contractile.ir import build
from contractile.ir.nodes import (
    Call,
    Concat,
    Contract,
    Load,
    Map,
    Node,
    Pick,
    Positions,
    Reduce,
    Reducer,
    Reshape,
    Select,
    Slot,
    View,
    astype,
)
from contractile.ir.walking import Recursion, in_order, transform, unwind

__all__ = [
    "Call",
    "Concat",
    "Contract",
    "Load",
    "Map",
    "Node",
    "Pick",
    "Positions",
    "Recursion",
    "Reduce",
    "Reducer",
    "Reshape",
    "Select",
    "Slot",
    "View",
    "astype",
    "build",
    "in_order",
    "transform",
    "unwind",
]
