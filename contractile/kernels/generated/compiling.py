"""The way to the compiler, which is loaded only when some loop is wanted."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from contractile.kernels.generated.frames import Processor
from contractile.kernels.tapes import Native


@cache
def is_installed() -> bool:
    wanted = os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0")
    return wanted and all(map(find_spec, ("llvmlite", "platformdirs")))


@cache
def compiler() -> ModuleType | None:
    """A worker may lack it though the planner's host has it."""
    try:
        return import_module(f"{__package__}.jit") if is_installed() else None
    except (ImportError, OSError):
        return None


def processor() -> Processor:
    return _loaded().PROCESSOR


def compiled(write: Callable[[Any, Processor], str], subject: Hashable) -> Native:
    """The function that ``write`` gives for the subject."""
    return _loaded().function_of(write, subject)


def _loaded() -> ModuleType:
    jit = compiler()
    assert jit is not None
    return jit
