"""Makes array-api-compat ask our arrays for their namespace.

SciPy and scikit-learn each carry a copy of that library, through which they find an
array's namespace. It gives any subclass of Dask's array its own wrapper of Dask's
functions, without calling ``__array_namespace__``, and it has no way to register
another. Those functions would leave the plan and the budget. So in each copy, as it is
imported, we wrap the private function that maps a class to its namespace.
``tests/array_api/test_libraries.py`` fails if a release renames that function.
"""

from __future__ import annotations

import sys
from functools import partial, wraps
from typing import Any

from contractile.api.array import Array
from contractile.importing import after_import

_PACKAGES = ("", "scipy._lib.", "scipy._external.", "sklearn.externals.")
"""Where the copies are."""


def _adapt(module: str) -> None:
    helpers = sys.modules[module]
    if (lookup := getattr(helpers, "_cls_to_namespace", None)) is None:
        return

    @wraps(lookup)
    def namespace_of(cls: type, *options: Any) -> Any:
        # For a class that it does not know, the library asks the array.
        return lookup(object if issubclass(cls, Array) else cls, *options)

    vars(helpers)["_cls_to_namespace"] = namespace_of


def install() -> None:
    """Adapt the copies that have been imported, and any that are imported later."""
    for package in _PACKAGES:
        name = f"{package}array_api_compat.common._helpers"
        after_import(name, partial(_adapt, name))
