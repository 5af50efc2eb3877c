"""The driver: plan for the resources at hand, run, keep scratch, resume, report."""

from contractile.execution.computing import compute, explain, plan
from contractile.execution.storing import Stopped, explain_store, store

__all__ = ["Stopped", "compute", "explain", "explain_store", "plan", "store"]
