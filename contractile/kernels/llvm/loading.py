"""Lazy loading of the compiler, which happens only when some loop is needed."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from contractile.extras import can_compile
from contractile.kernels.command_buffers import Native
from contractile.kernels.processor import Processor


@cache
def compiler() -> ModuleType | None:
    """Load the compiler, or return None if this process has none or may not use it.

    That can happen under a compiled plan, on a worker that joined after the planning.
    """
    try:
        return import_module(f"{__package__}.jit") if can_compile() else None
    except (ImportError, OSError):
        return None


def processor() -> Processor:
    return _loaded().PROCESSOR


def compiled(write: Callable[[Any, Processor], str], subject: Hashable) -> Native:
    """Compile, once, the assembly that ``write`` gives for the subject."""
    return _loaded().function_of(write, subject)


def _loaded() -> ModuleType:
    jit = compiler()
    assert jit is not None
    return jit
