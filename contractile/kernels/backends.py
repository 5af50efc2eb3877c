"""The choice of a back end for a job, which is all that other packages see of them."""

from __future__ import annotations

from contractile.ir.formula import Formula
from contractile.kernels.base import Backend
from contractile.kernels.llvm.backend import GeneratedBackend
from contractile.kernels.numpy.backend import NumPyBackend
from contractile.kernels.processor import Processor


def backend_for(
    *,
    generated: bool = False,
    avx512: bool = False,
    cache: str | None = None,
    has_library: bool = False,
) -> Backend:
    """Return the best back end for workers that may or may not run generated code.

    ``cache`` is the folder that the user chose for compiled code. ``has_library`` says
    that the workers have loaded LLVM's library, as Numba does when it is imported.
    """
    processor = Processor.of(avx512=avx512)
    if generated:
        return GeneratedBackend(processor, cache, has_library)
    return NumPyBackend(processor)


def least_element_seconds(formula: Formula) -> float:
    """Return the least time that any back end takes for one element of a formula."""
    return backend_for(generated=True).element_seconds(formula)
