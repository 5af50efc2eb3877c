"""From a program to a plan: order, fusion, tiles, memory and time."""

from contractile.partition.budget import plan_for_budget, plan_job
from contractile.partition.lowering.stage_builder import Bindings
from contractile.partition.order.paths import find_paths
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
from contractile.partition.tiling.search import runner_up

__all__ = [
    "Bindings",
    "Driver",
    "Layout",
    "Machine",
    "Plan",
    "Request",
    "Sink",
    "Stage",
    "amount",
    "find_paths",
    "forget_plans",
    "in_blocks",
    "plan_for_budget",
    "plan_job",
    "runner_up",
]
