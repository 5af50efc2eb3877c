"""NumPy's BLAS, called from compiled code so that it can add to its result."""

from __future__ import annotations

import ctypes
from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np

from contractile.kernels.llvm.bodies import part_dtype
from contractile.kernels.llvm.frames import Frame
from contractile.kernels.llvm.transposes import mirror
from contractile.kernels.llvm.vectors import element_type
from contractile.kernels.processor import Processor

ROW_MAJOR, PLAIN, TRANSPOSED, UPPER = 101, 111, 112, 121
# How builds name the C interface, with the width of their integers.
_NAMES = (("scipy_cblas_{}64_", "i64"), ("cblas_{}64_", "i64"), ("cblas_{}", "i32"))
_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
# An enumeration, an integer, a matrix or vector, and the two scalars.
_PARAMETERS = {"gemm": "eeeiii1aibi0ci", "gemv": "eeii1aibi0ci", "syrk": "eeeii1ai0ci"}


class Routine(NamedTuple):
    name: str
    dtype: np.dtype
    integer: str
    depth: int


@cache
def find(name: str, dtype: np.dtype) -> tuple[int, str] | None:
    """Return a BLAS routine's address and its type of integer, if it is loaded."""
    # Symbols are also looked up in the libraries that this one is linked to.
    library = ctypes.CDLL(import_module("numpy._core._multiarray_umath").__file__)
    for pattern, integer in _NAMES:
        if found := getattr(
            library, pattern.format(_PREFIXES[dtype.char] + name), None
        ):
            return ctypes.cast(found, ctypes.c_void_p).value or 0, integer
    return None


def assembly(routine: Routine, processor: Processor) -> str:
    """Write a function that calls a BLAS routine on each matrix of a stack.

    Its arguments are whether to add, the three arrays, the routine's address, its
    enumerations and integers in order, and the stack.
    """
    code, real = Frame(), element_type(part_dtype(routine.dtype))
    adds = code.integer("icmp ne", code.argument(), 0)
    origins, function = code.arguments(3, "ptr"), code.argument("ptr")

    def scalar(value: str) -> str:
        if routine.dtype.kind != "c":
            return f"{real} {value}"
        place = code.local(real, 2)
        code.store(real, value, place)
        code.store(real, "0.0", code.at(place, routine.dtype.itemsize // 2))
        return f"ptr {place}"

    def parameter(letter: str) -> str:
        if letter in "01":
            return scalar(
                code.value(f"uitofp i1 {adds if letter == '0' else 1} to {real}")
            )
        if letter in "abc":
            return letter
        kind, value = "i32" if letter == "e" else routine.integer, code.argument()
        integers.append(value)
        narrow = kind != "i64"
        return f"{kind} {code.value(f'trunc i64 {value} to i32') if narrow else value}"

    integers: list[str] = []
    given = list(map(parameter, _PARAMETERS[routine.name]))
    with code.stack(origins, routine.depth) as at:
        arrays = {letter: f"ptr {x}" for letter, x in zip("abc", at, strict=True)}
        listed = ", ".join(arrays.get(x, x) for x in given)
        code.lines.append(f"call void {function}({listed})")
        if routine.name == "syrk":
            item = routine.dtype.itemsize
            strides = code.integer("mul", integers[-1], item), item
            mirror(code, at[2], integers[3], strides, item)
    return code.text(processor)
