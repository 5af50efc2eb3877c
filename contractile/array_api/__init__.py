"""The Python array API standard, over the planned NumPy functions.

https://data-apis.org/array-api/2024.12/ describes each function.

>>> import contractile as ct
>>> xp = ct.array_api
>>> int(xp.sum(xp.arange(10**12)[:5] ** 2))
30
"""

# ruff: noqa: F403  Each module lists its names.

import sys as _sys
from math import e, inf, nan, pi
from types import ModuleType as _ModuleType

import numpy as _np

from contractile.api.array import METHODS as _METHODS
from contractile.array_api import (
    _compat,
    _creation,
    _data_types,
    _elementwise,
    _manipulation,
    _products,
    _searching,
    _statistics,
    fft,
    linalg,
)
from contractile.array_api._creation import *
from contractile.array_api._data_types import *
from contractile.array_api._elementwise import *
from contractile.array_api._manipulation import *
from contractile.array_api._products import *
from contractile.array_api._searching import *
from contractile.array_api._statistics import *
from contractile.callers import calling_module as _calling_module

__array_api_version__ = "2024.12"
_VERSIONS = ("2021.12", "2022.12", "2023.12", __array_api_version__)

newaxis = None
globals().update(_data_types.DTYPES)

__all__ = ["__array_api_version__", "e", "fft", "inf", "linalg", "nan", "newaxis", "pi"]
__all__ += _creation.__all__
__all__ += _data_types.__all__
__all__ += _data_types.DTYPES
__all__ += _elementwise.__all__
__all__ += _manipulation.__all__
__all__ += _products.__all__
__all__ += _searching.__all__
__all__ += _statistics.__all__


def _namespace(api_version: str | None) -> _ModuleType:
    if api_version is not None and api_version not in _VERSIONS:
        raise ValueError(
            f"version {api_version!r} of the array API standard is not supported: use "
            f"one of {', '.join(_VERSIONS)}"
        )
    # xarray and flox look for all of NumPy's functions in the namespace that they get.
    if _calling_module().partition(".")[0] in ("xarray", "flox"):
        return _np
    return _sys.modules[__name__]


_METHODS["__array_namespace__"] = _namespace
_compat.install()
