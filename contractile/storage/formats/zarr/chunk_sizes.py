"""How far a remote Zarr array is compressed, from the sizes of a few of its objects."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

from contractile.storage.places import Remote
from contractile.storage.places.remote_file import HEAD

_SAMPLES = 8


def sampled_share(array: Any, folder: Remote) -> float:
    """Estimate the stored bytes for each byte of values, in one round trip.

    Objects are sampled along the diagonal of the whole ones. One that is missing or
    gives no size is left out, since the job's own reads will meet any fault.
    """
    sides = array.shards or array.chunks
    counts = [max(1, n // side) for n, side in zip(array.shape, sides, strict=True)]
    cells = {
        tuple((2 * k + 1) * count // (2 * _SAMPLES) for count in counts)
        for k in range(_SAMPLES)
    }
    keys = map(array.metadata.encode_chunk_key, cells)
    sizes = []
    for request in [(folder / key).request(HEAD) for key in keys]:
        with suppress(OSError):
            sizes.append(request.result().version.size)
    if not (known := [x for x in sizes if x]):
        return 1.0
    nbytes = math.prod(map(min, sides, array.shape)) * array.dtype.itemsize
    return float(sum(known) / len(known) / max(1, nbytes))
