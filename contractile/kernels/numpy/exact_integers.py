"""Integer and boolean matrix products through floating-point BLAS, exactly."""

from __future__ import annotations

import numpy as np

from contractile.kernels.numpy.matmul import multiply
from contractile.kernels.workspace import Workspace


def multiply_exactly(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, workspace: Workspace
) -> None:
    """Do ``np.matmul(a, b, out=out)``: integers wrap, and booleans are or/and."""
    if out.dtype == np.bool_:
        # Rounding never takes a sum of non-negative terms back to zero.
        np.greater(_product(a, b, out, np.float32, workspace), 0, out=out)
        return
    a, b = _signed(a), _signed(b)
    largest_a, largest_b = _magnitude(a), _magnitude(b)
    # No partial sum exceeds this in any order of summation, and a float holds
    # every integer up to 2 to the power of its significand's bits.
    bound = largest_a * largest_b * a.shape[-1]
    if bound > 2**53:
        _multiply_digits(a, b, out, (largest_a, largest_b), workspace)
        return
    product = _product(
        a, b, out, np.float32 if bound <= 2**24 else np.float64, workspace
    )
    if bound > np.iinfo(out.dtype).max or out.dtype.kind == "u":
        product = _as_int64(product, workspace)  # only integer casts wrap reliably
    np.copyto(out, product, casting="unsafe")


def _multiply_digits(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    largest: tuple[int, int],
    workspace: Workspace,
) -> None:
    """Do long multiplication, in a base small enough for each product to be exact."""
    bits = (53 - a.shape[-1].bit_length()) // 2
    shifts_a, shifts_b = (range(0, max(x.bit_length(), 1), bits) for x in largest)
    out[...] = 0
    total = out.view(f"u{out.itemsize}")
    for shift_a in shifts_a:
        digit_a = _digit(a, shift_a, shifts_a, workspace, "digit a")
        for shift_b in shifts_b:
            if shift_a + shift_b >= 8 * out.itemsize:
                break  # wraps to nothing
            digit_b = _digit(b, shift_b, shifts_b, workspace, "digit b")
            product = _product(digit_a, digit_b, out, np.float64, workspace)
            term = _as_int64(product, workspace).view(np.uint64)
            term <<= shift_a + shift_b
            np.add(total, term, out=total, casting="unsafe")


def _digit(
    array: np.ndarray, shift: int, shifts: range, workspace: Workspace, name: str
) -> np.ndarray:
    digit = workspace.like(name, array, np.int64)
    np.right_shift(array, shift, out=digit, dtype=np.int64)
    if shift != shifts[-1]:  # the leading digit keeps the sign
        digit &= (1 << shifts.step) - 1
    return digit


def _product(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, dtype: type, workspace: Workspace
) -> np.ndarray:
    left = workspace.like("float a", a, dtype)
    np.copyto(left, a, casting="unsafe")
    if a.__array_interface__ == b.mT.__array_interface__:
        right = left.mT  # NumPy sees a matrix times its transpose and computes half
    else:
        right = workspace.like("float b", b, dtype)
        np.copyto(right, b, casting="unsafe")
    product = workspace.take("float product", out.shape, dtype)
    multiply(left, right, product)
    return product


def _as_int64(product: np.ndarray, workspace: Workspace) -> np.ndarray:
    whole = workspace.take("whole product", product.shape, np.int64)
    np.copyto(whole, product, casting="unsafe")
    return whole


def _signed(array: np.ndarray) -> np.ndarray:
    """Return values that are equal modulo 2**64, and within the range of int64."""
    return array.view(np.int64) if array.dtype == np.uint64 else array


def _magnitude(array: np.ndarray) -> int:
    return max(int(array.max()), -int(array.min()))
