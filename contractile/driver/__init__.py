"""The driver: plan for the resources at hand, run, keep scratch, resume, report."""

from contractile.driver.cluster_runs import ClusterLostError
from contractile.driver.computing import compute, explain, plan
from contractile.driver.storing import explain_store, store

__all__ = [
    "ClusterLostError",
    "compute",
    "explain",
    "explain_store",
    "plan",
    "store",
]
