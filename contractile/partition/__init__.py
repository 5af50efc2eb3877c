"""From a program to a plan: order, fusion, tiles, memory and time."""

from contractile.partition.budget import plan_for_budget, plan_job
from contractile.partition.lowering.stage_builder import Bindings
from contractile.partition.options import current_options, using_options
from contractile.partition.order.paths import find_paths
from contractile.partition.pipeline import Pipeline
from contractile.partition.plan import Plan
from contractile.partition.planner import forget_plans
from contractile.partition.report.description import amount
from contractile.partition.request import (
    Driver,
    Layout,
    Machine,
    Request,
    Sink,
    in_blocks,
)
from contractile.partition.stage import Stage

__all__ = [
    "Bindings",
    "Driver",
    "Layout",
    "Machine",
    "Pipeline",
    "Plan",
    "Request",
    "Sink",
    "Stage",
    "amount",
    "current_options",
    "find_paths",
    "forget_plans",
    "in_blocks",
    "plan_for_budget",
    "plan_job",
    "using_options",
]
