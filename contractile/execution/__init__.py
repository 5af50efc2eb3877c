"""The driver: plan for the resources at hand, run, keep scratch, resume, report."""

from contractile.execution.computing import compute, explain, plan
from contractile.execution.storing import explain_store, store
from contractile.execution.workers import ClusterLostError

__all__ = [
    "ClusterLostError",
    "compute",
    "explain",
    "explain_store",
    "plan",
    "store",
]
