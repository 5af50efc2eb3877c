"""Optional packages, imported when first needed."""

from __future__ import annotations

import importlib
from functools import cache
from importlib.util import find_spec
from types import ModuleType

from contractile.system.memory import may_execute_new_code


def require(module: str, extra: str) -> ModuleType:
    """Import ``module``, or raise an ImportError that says how to install it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise  # It is installed but broken, and installing again would not help.
        raise ImportError(
            f"this needs the package {package}, which is not installed: run "
            f"'pip install {package}' (it is part of contractile's extra '{extra}')",
            name=package,
        ) from None


def can_compile() -> bool:
    """Tell whether this process can run generated code, without loading LLVM."""
    return _has_compiler() and may_execute_new_code()


@cache
def _has_compiler() -> bool:
    return all(map(find_spec, ("llvmlite", "platformdirs")))
