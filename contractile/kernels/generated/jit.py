"""Compiling a nest with Numba, which keeps it on disk. Importing this loads Numba."""

from __future__ import annotations

import hashlib
import pickle
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding
import llvmlite.ir
import numba
import numpy as np
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from contractile.kernels.generated.emitting import assembly
from contractile.kernels.generated.nests import Nest

Function = Callable[[np.ndarray], None]
_SIGNATURE = numba.void(numba.int64[::1])
_LOCK = threading.Lock()
_TEXTS: dict[str, str] = {}


def function_of(nest: Nest) -> Function:
    with _LOCK:
        return _function_of(nest)


@cache
def _function_of(nest: Nest) -> Function:
    processor = cpu_target.target_context.codegen().magic_tuple()
    text = assembly(nest, "LOOP", 64 if "+avx512f" in processor[2] else 32)
    name = "loop_" + hashlib.sha256(repr((processor, text)).encode()).hexdigest()[:32]
    _TEXTS[name] = text.replace("@LOOP", f"@{name}")

    def loop(given: np.ndarray) -> None:
        _call(name, given)  # type: ignore[call-arg]

    # Numba numbers the variants of a function in an index that it does not lock, so
    # two workers could swap their code. Under its own name, a loop has one variant.
    loop.__qualname__ = name
    try:
        return numba.njit(_SIGNATURE, nogil=True, cache=True)(loop)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        # There is no folder to write in, the disk is full, or a file was cut short.
        return numba.njit(_SIGNATURE, nogil=True)(loop)
    finally:
        del _TEXTS[name]


@intrinsic(prefer_literal=True)
def _call(typing: Any, name: Any, given: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        module = llvmlite.binding.parse_assembly(_TEXTS[name.literal_value])
        module.triple = builder.module.triple
        module.data_layout = builder.module.data_layout
        context.active_code_library.add_llvm_module(module)
        data = context.make_array(given)(context, builder, arguments[1]).data
        kind = llvmlite.ir.FunctionType(llvmlite.ir.VoidType(), [data.type])
        builder.call(
            llvmlite.ir.Function(builder.module, kind, name.literal_value), [data]
        )
        return context.get_dummy_value()

    return numba.void(name, given), generate
