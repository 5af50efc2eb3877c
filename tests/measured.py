"""Runs one job in this process, and prints its peak memory above a tiny job's."""

import json
import os
import sys
import warnings
from pathlib import Path

import dask
import numpy as np
import scipy.sparse

import contractile as ct
from contractile.driver import explain_store

JOBS = {
    "product": ct.matmul,
    "gram": lambda x: ct.einsum("ni,nj->ij", x, x),
    "transform": lambda v, c: ct.einsum("pqrs,pi,qj,rk,sl->ijkl", v, c, c, c, c),
    "bilinear": ct.bilinear,
    "cross": ct.cross,
    "integer": lambda x: ct.einsum("ni,nj->ij", x, x, dtype="int64"),
    "narrow": lambda g, mean, sd: (lambda z: ct.matmul(z.T, z))((g - mean) / sd),
    "scaled": lambda a, b: ct.matmul(a, b) / 4,
    "chained": lambda a, b: ct.matmul(ct.matmul(a, b), b.T),
    "sparse": lambda x, w: ct.linear(x, scipy.sparse.csr_array(w.compute())),
}


def status(field):
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith(field):
            return 1024 * int(line.split()[1])
    raise LookupError(field)


def reset_peak():
    """Forget this process's peak, and give its resident bytes now."""
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def run_tiny_job(operand, output):
    corner = operand[(slice(2),) * 2 + (0,) * (operand.ndim - 2)]
    tiny = ct.matmul(corner, corner, dtype="f8")
    ct.store(tiny, Path(output).with_stem(f"tiny-{os.getpid()}"))


def main(name, budget, output, *paths):
    warnings.simplefilter("error")
    operands = [np.load(x[1:]) if x[0] == "=" else ct.open(x) for x in paths]
    run_tiny_job(operands[0], output)
    result = JOBS[name](*operands)
    plan = explain_store(result, output, memory=budget, overwrite=False, resume=False)
    before = reset_peak()
    ct.store(result, output, memory=budget)
    peak = status("VmHWM") - before
    print(json.dumps({"peak": peak, "planned": plan.peak_memory, "plan": str(plan)}))


if __name__ == "__main__":
    with dask.config.set(num_workers=2):
        main(*sys.argv[1:])
