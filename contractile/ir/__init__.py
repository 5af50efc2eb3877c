"""The one representation of a program: its nodes, their rewrites and their digest."""

from contractile.ir import build
from contractile.ir.calls import Call, Slot, astype
from contractile.ir.indices import Pick, Positions
from contractile.ir.ops.apply import Apply
from contractile.ir.ops.base import Node
from contractile.ir.ops.concat import Concat
from contractile.ir.ops.contract import Contract
from contractile.ir.ops.digit_counts import DigitCounts
from contractile.ir.ops.gather import Gather
from contractile.ir.ops.load import Load
from contractile.ir.ops.map import Map
from contractile.ir.ops.parameter import Parameter
from contractile.ir.ops.reduce import Reduce
from contractile.ir.ops.reshape import Reshape
from contractile.ir.ops.row_factor import RowFactor
from contractile.ir.ops.scan import Scan
from contractile.ir.ops.scatter import Scatter
from contractile.ir.ops.select import Select
from contractile.ir.ops.view import View
from contractile.ir.ops.window import Window
from contractile.ir.reducers import Reducer
from contractile.ir.walking import Recursion, in_order, transform, unwind

__all__ = [
    "Apply",
    "Call",
    "Concat",
    "Contract",
    "DigitCounts",
    "Gather",
    "Load",
    "Map",
    "Node",
    "Parameter",
    "Pick",
    "Positions",
    "Recursion",
    "Reduce",
    "Reducer",
    "Reshape",
    "RowFactor",
    "Scan",
    "Scatter",
    "Select",
    "Slot",
    "View",
    "Window",
    "astype",
    "build",
    "in_order",
    "transform",
    "unwind",
]
