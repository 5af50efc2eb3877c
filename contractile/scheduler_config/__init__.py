"""Resource detection, BLAS threads, and local, cluster and batch set-up.

Importing this package does not import ``distributed``, so a job on local threads
never pays for it.
"""

from contractile.scheduler_config.blas import single_threaded_blas
from contractile.scheduler_config.clients import active_client, connect
from contractile.scheduler_config.launch import cluster
from contractile.scheduler_config.machine import available_memory
from contractile.scheduler_config.resources import Resources, find_resources
from contractile.scheduler_config.sizes import parse_memory

__all__ = [
    "Resources",
    "active_client",
    "available_memory",
    "cluster",
    "connect",
    "find_resources",
    "parse_memory",
    "single_threaded_blas",
]
