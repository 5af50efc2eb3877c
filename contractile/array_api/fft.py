"""The standard's Fourier transform extension, over ``np.fft``."""

from __future__ import annotations

from typing import Any

import numpy as np

from contractile.api.array import Array
from contractile.array_api._arrays import lazy, returned
from contractile.array_api._creation import arange

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]


def fft(x: Array, /, *, n: Any = None, axis: Any = -1, norm: Any = "backward") -> Array:
    return returned(np.fft.fft(lazy(x), n, axis, norm))


def ifft(
    x: Array, /, *, n: Any = None, axis: Any = -1, norm: Any = "backward"
) -> Array:
    return returned(np.fft.ifft(lazy(x), n, axis, norm))


def rfft(
    x: Array, /, *, n: Any = None, axis: Any = -1, norm: Any = "backward"
) -> Array:
    return returned(np.fft.rfft(lazy(x), n, axis, norm))


def irfft(
    x: Array, /, *, n: Any = None, axis: Any = -1, norm: Any = "backward"
) -> Array:
    return returned(np.fft.irfft(lazy(x), n, axis, norm))


def hfft(
    x: Array, /, *, n: Any = None, axis: Any = -1, norm: Any = "backward"
) -> Array:
    return returned(np.fft.hfft(lazy(x), n, axis, norm))


def ihfft(
    x: Array, /, *, n: Any = None, axis: Any = -1, norm: Any = "backward"
) -> Array:
    return returned(np.fft.ihfft(lazy(x), n, axis, norm))


def fftn(
    x: Array, /, *, s: Any = None, axes: Any = None, norm: Any = "backward"
) -> Array:
    return returned(np.fft.fftn(lazy(x), s, axes, norm))


def ifftn(
    x: Array, /, *, s: Any = None, axes: Any = None, norm: Any = "backward"
) -> Array:
    return returned(np.fft.ifftn(lazy(x), s, axes, norm))


def rfftn(
    x: Array, /, *, s: Any = None, axes: Any = None, norm: Any = "backward"
) -> Array:
    return returned(np.fft.rfftn(lazy(x), s, axes, norm))


def irfftn(
    x: Array, /, *, s: Any = None, axes: Any = None, norm: Any = "backward"
) -> Array:
    return returned(np.fft.irfftn(lazy(x), s, axes, norm))


def fftshift(x: Array, /, *, axes: Any = None) -> Array:
    return returned(np.fft.fftshift(lazy(x), axes))


def ifftshift(x: Array, /, *, axes: Any = None) -> Array:
    return returned(np.fft.ifftshift(lazy(x), axes))


def fftfreq(n: Any, /, *, d: Any = 1.0, dtype: Any = None, device: Any = None) -> Array:
    places = arange(n, device=device)
    signed = np.where(places < (n + 1) // 2, places, places - n)
    return returned((signed * (1.0 / (n * d))).astype(np.dtype(dtype)))


def rfftfreq(
    n: Any, /, *, d: Any = 1.0, dtype: Any = None, device: Any = None
) -> Array:
    places = arange(n // 2 + 1, device=device)
    return returned((places * (1.0 / (n * d))).astype(np.dtype(dtype)))
