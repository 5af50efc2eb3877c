"""The gradient rule of elementwise functions, and their derivatives."""

from __future__ import annotations

import sys
from collections.abc import Callable
from math import log, pi, sqrt
from typing import Any

import numpy as np

from contractile.api.gradients.backward import Cotangent, added, name_of, rule
from contractile.api.gradients.views import summed_to
from contractile.ir import Map, Node, Slot, build
from contractile.ir.operators import Symbol
from contractile.ir.tracing import NoGradientError

Partial = Callable[..., Any] | None
"""Takes the cotangent, the function's result and its arguments, as symbols or scalars,
and returns the cotangent times one partial derivative. None stands for zero."""


def _same(g: Any, *_: Any) -> Any:
    return g


def _special(name: str, *arguments: Any) -> Any:
    """Call a function of SciPy's, which a program that needs it has imported."""
    return getattr(sys.modules["scipy.special"], name)(*arguments)


def _log(x: Any) -> Any:
    """Return the logarithm, but 0 at 0. That of a Python scalar stays one."""
    if not isinstance(x, Symbol):
        return float(np.log(x or 1))
    return np.log(x + (x == 0))


def _power(g: Any, y: Any, x: Any, p: Any) -> Any:
    if isinstance(p, Symbol):
        return g * p * x ** np.where(p == 0, 1, p - 1)
    return g * p if p in (0, 1) else g * p * (x if p == 2 else x ** (p - 1))


def _share(g: Any, wins: Any, ties: Any) -> Any:
    """Give the cotangent to the argument that wins, and half of it to each of a tie."""
    return np.where(wins, g, np.where(ties, g / 2, 0))


def _extreme(beats: np.ufunc, skips_nan: bool) -> tuple[Partial, Partial]:
    def first(g: Any, y: Any, a: Any, b: Any) -> Any:
        wins = beats(a, b) | (b != b) if skips_nan else beats(a, b)
        return _share(g, wins, a == b)

    return first, lambda g, y, a, b: first(g, y, b, a)


def _clip(argument: int) -> Partial:
    """Differentiate ``minimum(maximum(x, low), high)`` by one of the three."""

    def partial(g: Any, y: Any, x: Any, low: Any, high: Any) -> Any:
        raised = x if low is None else np.maximum(x, low)
        if argument == 2:
            return _share(g, high < raised, high == raised)
        g = g if high is None else _share(g, raised < high, raised == high)
        if low is None:
            return g
        return _share(g, low > x if argument else x > low, x == low)

    return partial


def _sinc(g: Any, y: Any, x: Any) -> Any:
    near_zero = abs(x) < 1e-4  # There the difference below loses its digits.
    slope = (np.cos(pi * x) - y) / np.where(near_zero, 1, x)
    return g * np.where(near_zero, x * (-(pi**2) / 3), slope)


_GAUSSIAN = 2 / sqrt(pi)

# For each function, the partial derivative by each of its arguments.
_NUMPY: dict[str, tuple[Partial, ...]] = {
    "add": (_same, _same),
    "subtract": (_same, lambda g, *_: -g),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "negative": (lambda g, *_: -g,),
    "reciprocal": (lambda g, y, x: -g * y * y,),
    "square": (lambda g, y, x: g * (2 * x),),
    "sqrt": (lambda g, y, x: g / (2 * y),),
    "cbrt": (lambda g, y, x: g / (3 * y * y),),
    "remainder": (_same, lambda g, y, a, b: -g * np.floor_divide(a, b)),
    "fmod": (_same, lambda g, y, a, b: -g * np.rint((a - y) / b)),
    "ldexp": (lambda g, y, x, n: np.ldexp(g, n), None),
    "copysign": (lambda g, y, x, sign: g * np.sign(x) * np.sign(y), None),
    "heaviside": (None, lambda g, y, x, at_zero: np.where(x == 0, g, 0)),
    "nextafter": (_same, None),
    "hypot": (lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y),
    "maximum": _extreme(np.greater, skips_nan=False),
    "minimum": _extreme(np.less, skips_nan=False),
    "fmax": _extreme(np.greater, skips_nan=True),
    "fmin": _extreme(np.less, skips_nan=True),
    "clip": (_clip(0), _clip(1), _clip(2)),
    "exp": (lambda g, y, x: g * y,),
    "exp2": (lambda g, y, x: g * y * log(2),),
    "expm1": (lambda g, y, x: g * np.exp(x),),
    "log": (lambda g, y, x: g / x,),
    "log2": (lambda g, y, x: g / (x * log(2)),),
    "log10": (lambda g, y, x: g / (x * log(10)),),
    "log1p": (lambda g, y, x: g / (1 + x),),
    "logaddexp": (
        lambda g, y, a, b: g * np.exp(a - y),
        lambda g, y, a, b: g * np.exp(b - y),
    ),
    "logaddexp2": (
        lambda g, y, a, b: g * np.exp2(a - y),
        lambda g, y, a, b: g * np.exp2(b - y),
    ),
    "sin": (lambda g, y, x: g * np.cos(x),),
    "cos": (lambda g, y, x: -g * np.sin(x),),
    "tan": (lambda g, y, x: g * (1 + y * y),),
    "sinc": (_sinc,),
    "arcsin": (lambda g, y, x: g / np.sqrt((1 - x) * (1 + x)),),
    "arccos": (lambda g, y, x: -g / np.sqrt((1 - x) * (1 + x)),),
    "arctan": (lambda g, y, x: g / (1 + x * x),),
    "arctan2": (
        lambda g, y, a, b: g * b / (a * a + b * b),
        lambda g, y, a, b: -g * a / (a * a + b * b),
    ),
    "sinh": (lambda g, y, x: g * np.cosh(x),),
    "cosh": (lambda g, y, x: g * np.sinh(x),),
    "tanh": (lambda g, y, x: g * ((1 - y) * (1 + y)),),
    "arcsinh": (lambda g, y, x: g / np.hypot(x, 1),),
    "arccosh": (lambda g, y, x: g / np.sqrt((x - 1) * (x + 1)),),
    "arctanh": (lambda g, y, x: g / ((1 - x) * (1 + x)),),
    **dict.fromkeys(
        ["power", "float_power"], (_power, lambda g, y, x, p: g * y * _log(x))
    ),
    **dict.fromkeys(["absolute", "fabs"], (lambda g, y, x: g * np.sign(x),)),
    **dict.fromkeys(["deg2rad", "radians"], (lambda g, *_: np.deg2rad(g),)),
    **dict.fromkeys(["rad2deg", "degrees"], (lambda g, *_: np.rad2deg(g),)),
    **dict.fromkeys(["positive", "conjugate", "real"], (_same,)),
    **dict.fromkeys(["floor", "ceil", "trunc", "fix", "rint", "round"], (None,)),
    **dict.fromkeys(["sign", "imag", "angle", "spacing"], (None,)),
    "floor_divide": (None, None),
}
_SCIPY: dict[str, tuple[Partial, ...]] = {
    "expit": (lambda g, y, x: g * (y * (1 - y)),),
    "log_expit": (lambda g, y, x: g * _special("expit", -x),),
    "logit": (lambda g, y, x: g / (x * (1 - x)),),
    "erf": (lambda g, y, x: g * _GAUSSIAN * np.exp(-x * x),),
    "erfc": (lambda g, y, x: -g * _GAUSSIAN * np.exp(-x * x),),
    "erfcx": (lambda g, y, x: g * (2 * x * y - _GAUSSIAN),),
    "erfinv": (lambda g, y, x: g / _GAUSSIAN * np.exp(y * y),),
    "ndtr": (lambda g, y, x: g * np.exp(-x * x / 2) / sqrt(2 * pi),),
    "log_ndtr": (lambda g, y, x: g * np.exp(-x * x / 2 - y) / sqrt(2 * pi),),
    "ndtri": (lambda g, y, x: g * np.exp(y * y / 2) * sqrt(2 * pi),),
    "gamma": (lambda g, y, x: g * y * _special("psi", x),),
    "gammaln": (lambda g, y, x: g * _special("psi", x),),
    "betaln": (
        lambda g, y, a, b: g * (_special("psi", a) - _special("psi", a + b)),
        lambda g, y, a, b: g * (_special("psi", b) - _special("psi", a + b)),
    ),
    "entr": (lambda g, y, x: -g * (np.log(x) + 1),),
    "xlogy": (
        lambda g, y, a, b: g * np.log(b),
        lambda g, y, a, b: g * a / np.where(a == 0, np.where(b == 0, 1, b), b),
    ),
    "xlog1py": (
        lambda g, y, a, b: g * np.log1p(b),
        lambda g, y, a, b: g * a / np.where(a == 0, np.where(b == -1, 1, 1 + b), 1 + b),
    ),
    "i0": (lambda g, y, x: g * _special("i1", x),),
    **{name: _NUMPY[name] for name in ("expm1", "log1p", "cbrt", "exp2")},
}
DERIVATIVES: dict[str | None, tuple[Partial, ...]] = {
    "contractile.astype": (_same, None),
    "contractile.nonzero_weight": (_same,),
    "contractile.valid_weights": (_same, None),
    "contractile.traced": (_same, None),
    "numpy.where": (None, _same, _same),
    "numpy.nan_to_num": (_same,),
    **{f"numpy.{name}": partials for name, partials in _NUMPY.items()},
    **{f"scipy.special.{name}": partials for name, partials in _SCIPY.items()},
}


@rule(Map)
def _map(node: Map, cotangent: Cotangent, position: int) -> Node | Cotangent | None:
    call = node.call
    if call.known_name not in DERIVATIVES:
        raise NoGradientError(name_of(node))
    arguments = [
        _symbol(node.operands[x], node.dtype) if type(x) is Slot else x
        for x in call.arguments
    ]
    terms = []
    for n, partial in enumerate(DERIVATIVES[call.known_name]):
        if partial and type(slot := call.arguments[n]) is Slot and slot == position:
            values = partial(Symbol(cotangent.values), Symbol(node), *arguments).node
            values = build.broadcast_to(build.cast(values, node.dtype), node.shape)
            terms.append(Cotangent(values, _mask(node, n, cotangent.mask)))
    if not terms:
        return None
    total, shape = added(terms), node.operands[position].shape
    return total if shape == node.shape else summed_to(total.node, shape)


def _symbol(operand: Node, dtype: np.dtype) -> Symbol:
    """Wrap an operand. Integers become floats, whose arithmetic cannot wrap around."""
    return Symbol(operand if operand.dtype.kind == "f" else build.cast(operand, dtype))


def _mask(node: Map, argument: int, outer: Node | None) -> Node | None:
    """Return where the result uses an argument, within the mask of its cotangent."""
    first = node.call.arguments[0]
    if node.call.function is np.nan_to_num:
        used = build.elementwise(np.isfinite, node.operands[0])
    elif node.call.function is np.where:
        given = (
            node.operands[first] if type(first) is Slot else build.load(np.array(first))
        )
        used = build.cast(given, bool)
        used = used if argument == 1 else build.elementwise(np.logical_not, used)
    else:
        return outer
    return used if outer is None else build.elementwise(np.logical_and, outer, used)
