"""Arrays in scratch storage that outlive the job which wrote them."""

from __future__ import annotations

import uuid

import numpy as np

from contractile.contraction import Shape
from contractile.driver.job import scratch_folder
from contractile.storage import Scratch, Source, Target


def lasting_array(
    shape: Shape, dtype: np.dtype, several_hosts: bool
) -> tuple[Target, Source]:
    """Make an array in a folder of its own, which goes when the source is freed."""
    scratch = Scratch(scratch_folder(), uuid.uuid4().hex)
    try:
        target, source, _ = scratch.array("", shape, dtype, several_hosts)
    except BaseException:
        scratch.remove()
        raise
    scratch.remove_with(source)
    return target, source
