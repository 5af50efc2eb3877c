"""The driver: plan for the resources at hand, run, keep scratch, resume, report."""

from contractile.driver.cluster_runs import ClusterLostError
from contractile.driver.compute import compute, executable_for
from contractile.driver.in_memory import TooLargeError
from contractile.driver.reports import reporting
from contractile.driver.shape_plans import plan
from contractile.driver.store import explain_store, store

__all__ = [
    "ClusterLostError",
    "TooLargeError",
    "compute",
    "executable_for",
    "explain_store",
    "plan",
    "reporting",
    "store",
]
