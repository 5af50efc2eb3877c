"""The vector instructions of this machine, for both plans and generated code."""

from __future__ import annotations

# NumPy's public report names only the features that its own build dispatches on.
from numpy._core._multiarray_umath import (  # type: ignore[import-not-found]
    __cpu_features__ as _FEATURES,
)


def has_avx512() -> bool:
    return bool(_FEATURES.get("AVX512F"))


def has_avx2() -> bool:
    """Whether it has both AVX2 and fused multiply-add."""
    return bool(_FEATURES.get("AVX2") and _FEATURES.get("FMA3"))
