"""From contractions to a plan: order, fusion, tiles and cost."""

from contractile.partition.budget import plan_for_budget, plan_job
from contractile.partition.facts import Layout, Machine, Path, Request, Sink
from contractile.partition.order import find_paths
from contractile.partition.plan import Origin, Plan, Stage
from contractile.partition.planner import Driver, forget_plans, in_blocks
from contractile.partition.search import runner_up
from contractile.partition.text import amount

__all__ = [
    "Driver",
    "Layout",
    "Machine",
    "Origin",
    "Path",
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
