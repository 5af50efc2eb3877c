"""Random programs that run alike on NumPy arrays and on contractile's.

    program = random_program(seed)
    program.check(ct.compute(*program(map(ct.asarray, program.inputs))))

The data are small integers, so most values are exact in any order of summation. Steps
that a rounding error could flip, such as a comparison, are applied only to those.
"""

import operator
import warnings
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import contractile as ct

DTYPES = ["f8"] * 5 + ["f4"] * 3 + ["i8", "i4", "i1", "u1", "?", "f2", "c16"]
LENGTHS = [1, 2, 3, 5, 7, 11]
LARGEST_VALUE = 1000


@dataclass
class Value:
    array: np.ndarray
    error: float = 0.0
    """A generous bound on what rounding may change; 0 if it is exact."""


@dataclass
class Program:
    inputs: list
    steps: list = field(default_factory=list)
    """Each is a name, a function, and the numbers of the values that it takes."""
    values: list = field(default_factory=list)
    results: list = field(default_factory=list)
    parameter: int = 3
    """A scalar that some steps read. ``check`` holds only for this first value."""

    def __call__(self, arrays):
        """A list of at least two results, from one array for each input."""
        values = list(arrays)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            for _, function, numbers in self.steps:
                values.append(function(*(values[n] for n in numbers)))
        return [values[n] for n in self.results]

    def check(self, results):
        """Assert that the results have NumPy's shapes, dtypes and values."""
        for number, found in zip(self.results, results, strict=True):
            expected = self.values[number]
            np.testing.assert_allclose(
                np.asarray(found),
                expected.array,
                rtol=0,
                atol=expected.error,
                strict=True,
                err_msg=f"value {number} of\n{self}",
            )

    def __str__(self):
        made = [("input", None, [])] * len(self.inputs) + self.steps
        return "\n".join(
            f"{n} = {name} {list(numbers)}: {value.array.shape} {value.array.dtype}"
            for n, ((name, _, numbers), value) in enumerate(
                zip(made, self.values, strict=True)
            )
        )


def random_program(seed, lengths=LENGTHS, most_elements=5000):
    """A program of 2 to 8 operations, whose axes have two or three of ``lengths``."""
    draw = Draw(seed, lengths, most_elements)
    program = draw.program
    count = draw.integer(2, 8)
    while len(program.steps) < count:
        last = len(program.steps) == count - 1
        kind = selection if last and draw.chance(0.25) else draw.one(KINDS)
        draw.attempt(kind)
    used = {n for _, _, numbers in program.steps for n in numbers}
    made = range(len(program.inputs), len(program.values))
    program.results = [n for n in made if n not in used or draw.chance(0.15)]
    if len(program.results) < 2:
        program.results.insert(0, draw.one(made[:-1]))
    return program


class Unsuitable(Exception):
    """The values at hand do not suit the kind of step that was drawn."""


def need(condition):
    if not condition:
        raise Unsuitable


class Draw:
    def __init__(self, seed, lengths, most_elements):
        self.rng = np.random.default_rng(seed)
        self.lengths = [self.one(lengths) for _ in range(self.integer(2, 3))]
        self.most_elements = most_elements
        inputs = [self.data() for _ in range(self.integer(2, 4))]
        self.program = Program(inputs, values=[Value(x) for x in inputs])

    def integer(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def chance(self, share):
        return self.rng.random() < share

    def one(self, choices):
        return choices[self.integer(0, len(choices) - 1)]

    def data(self):
        shape = [self.one(self.lengths) for _ in range(self.one([1, 2, 2, 2, 3, 3]))]
        while np.prod(shape) > self.most_elements:
            shape.pop()
        dtype = np.dtype(self.one(DTYPES))
        values = self.rng.integers(0 if dtype.kind in "ub" else -3, 4, shape)
        if dtype.kind == "c":
            values = values + 1j * self.rng.integers(-2, 3, shape)
        array = np.array(values, dtype, order=self.one("CCF"))
        if dtype.kind in "fc" and self.chance(0.35):
            array[self.rng.random(shape) < 0.08] = np.nan
        return array

    def take(self, suits=lambda x: True, exact=False):
        """An operand of the step at hand; the newest value is the likeliest."""
        values = self.program.values
        found = [
            n
            for n, x in enumerate(values)
            if suits(x.array) and not (exact and x.error)
        ]
        need(found)
        self.taken.append(found[-1] if self.chance(0.55) else self.one(found))
        return values[self.taken[-1]].array

    def axis(self, x):
        need(x.ndim)
        return self.integer(-x.ndim, x.ndim - 1)

    def axes(self, x):
        if not x.ndim or self.chance(0.15):
            return None
        if self.chance(0.7):
            return self.axis(x)
        return tuple(n for n in range(x.ndim) if self.chance(0.6))

    def attempt(self, kind):
        self.taken, self.rounds = [], False
        try:
            name, function = kind(self)
        except Unsuitable:
            return
        operands = [self.program.values[n] for n in self.taken]
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            try:
                array = np.asarray(function(*(x.array for x in operands)))
            except (TypeError, ValueError, OverflowError):  # Such as -True.
                return
        if array.size > self.most_elements or array.ndim > 5:
            return
        if (largest := _largest(array)) > LARGEST_VALUE:
            return
        error = 0.0
        if self.rounds or any(x.error for x in operands):
            if array.dtype.kind not in "fc":
                return
            scale = max(1, largest, *(_largest(x.array) for x in operands))
            terms = max(x.array.size for x in operands) / max(1, array.size)
            # A step may sum all of an operand, whose errors add up as a random walk.
            roundings = 16 + max(x.array.size for x in operands) ** 0.5
            error = roundings * np.finfo(array.dtype).eps * scale
            error += 2 * scale * max(1, terms) * sum(x.error for x in operands)
            if error > 0.1:  # A test of it would show little.
                return
        self.program.steps.append((name, function, tuple(self.taken)))
        self.program.values.append(Value(array, float(error)))


def _largest(array):
    return float(np.fmax.reduce(abs(array.astype(complex)), None, initial=0))


def real(x):
    return x.dtype.kind != "c"


def broadcasts(shape):
    def suits(x):
        pairs = zip(x.shape[::-1], shape[::-1], strict=False)
        return all(m == n or 1 in (m, n) for m, n in pairs)

    return suits


def index(draw):
    x = draw.take(np.ndim)
    items, gathers = [], draw.chance(0.4)
    gathered = draw.axis(x) % x.ndim
    for axis, n in enumerate(x.shape):
        if gathers and axis == gathered and n:
            places = draw.rng.integers(-n, n, draw.one(draw.lengths))
            items.append(draw.one([places, draw.rng.random(n) < 0.7]))
        elif not gathers and n and draw.chance(0.2):
            items.append(draw.integer(-n, n - 1))
        else:
            cut = slice(draw.integer(0, n // 2), draw.integer(n // 2, n) + 1)
            steps = slice(None, None, draw.one([-2, -1, 2, 3]))
            items.append(draw.one([slice(None), slice(None), cut, steps]))
        if not gathers and draw.chance(0.15):
            items.append(None)
    return f"index {items}", lambda x: x[tuple(items)]


def view(draw):
    x = draw.take(np.ndim)
    order = tuple(draw.rng.permutation(x.ndim).tolist())
    a, b, n = draw.axis(x), draw.axis(x), draw.one(draw.lengths)
    shape, offset = (*x.shape[: a % x.ndim], -1), draw.integer(-1, 1)
    return draw.one(
        [
            (f"transpose {order}", lambda x: x.transpose(order)),
            ("T", lambda x: x.T),
            (f"moveaxis {a} {b}", lambda x: np.moveaxis(x, a, b)),
            (f"reshape {shape}", lambda x: x.reshape(shape)),
            ("reshape backwards", lambda x: np.reshape(x, x.shape[::-1])),
            (f"split by {n}", lambda x: x.reshape(*x.shape[:-1], -1, n)),
            (f"broadcast {n}", lambda x: np.broadcast_to(x, (n, *x.shape))),
            (f"diagonal {offset} {a} {b}", lambda x: np.diagonal(x, offset, a, b)),
            (f"rechunk {n}", lambda x: x.rechunk(n) if hasattr(x, "rechunk") else x),
        ]
    )


SMOOTH = {
    "negative": operator.neg,
    "abs": abs,
    "square": lambda x: x**2,
    "scale": lambda x: 2 * x,
    "from one": lambda x: 1 - x,
    "half": lambda x: x * 0.5,
    "float32 scalar": lambda x: np.float32(3) + x,
    "real": lambda x: x.real,
    "imag": np.imag,
    "conj": lambda x: x.conj(),
    "nan_to_num": np.nan_to_num,
    "to float64": lambda x: x.real.astype("f8"),
    "triu": lambda x: np.triu(x, 1),
    "tril": np.tril,
}
ROUNDING = {
    "third": lambda x: x / 3,
    "exp": lambda x: np.exp(-abs(x.astype(np.result_type(x.dtype, "f4")))),
    "root": lambda x: np.sqrt(abs(x * 1.0) + 1),
}
ABRUPT = {
    "positive": lambda x: x > 0,
    "isnan": np.isnan,
    "clip": lambda x: x.clip(0, 2),
    "modulo": lambda x: x % 3,
    "to float32": lambda x: x.astype("f4"),
    "to int32": lambda x: np.nan_to_num(x).astype("i4"),
}


def unary(draw):
    table = draw.one([SMOOTH, SMOOTH, ROUNDING, ABRUPT])
    x = draw.take(real, exact=True) if table is ABRUPT else draw.take()
    draw.rounds = table is ROUNDING
    name = draw.one(list(table))
    need(x.ndim or not name.startswith("tri"))
    return name, table[name]


def binary(draw):
    if draw.chance(0.75):
        draw.take(broadcasts(draw.take().shape))
        if draw.chance(0.1):
            draw.rounds = True
            return "divide", lambda x, y: x / (abs(y * 1.0) + 1)
        function = draw.one([operator.add, operator.sub, operator.mul, operator.mul])
        return function.__name__, function
    suits = broadcasts(draw.take(real, exact=True).shape)
    draw.take(lambda y: real(y) and suits(y), exact=True)
    return draw.one(
        [
            ("maximum", np.maximum),
            ("less", operator.lt),
            ("where", lambda x, y: np.where(x > y, x, y)),
            ("where or 0", lambda x, y: np.where(x != y, 0, y)),
        ]
    )


def with_parameter(draw):
    program = draw.program
    if draw.chance(0.6):
        draw.take()
        function = draw.one([operator.add, operator.sub, operator.mul])
        return f"{function.__name__} parameter", lambda x: function(
            x, program.parameter
        )
    draw.take(real, exact=True)
    name, function = draw.one(
        [
            ("where", lambda x, p: np.where(x < p - 2, x, p)),
            ("clip", lambda x, p: np.clip(x, 0, p)),
            ("half", lambda x, p: x + p / 2),
        ]
    )
    return f"{name} parameter", lambda x: function(x, program.parameter)


def permuted_use(draw):
    x = draw.take(lambda x: len(set(x.shape)) < x.ndim)
    pairs = [
        (a, b) for a in range(x.ndim) for b in range(a) if x.shape[a] == x.shape[b]
    ]
    a, b = draw.one(pairs)
    if draw.chance(0.5):
        return f"symmetrised {a} {b}", lambda x: x + x.swapaxes(a, b)
    return f"exchange {a} {b}", lambda x: x * (2 * x - x.swapaxes(a, b))


def join(draw):
    x = draw.take()
    if draw.chance(0.4):
        draw.take(lambda y: y.shape == x.shape)
        axis = draw.integer(0, x.ndim)
        return f"stack {axis}", lambda x, y: np.stack([x, y, x], axis)
    axis = draw.axis(x) % x.ndim

    def others(y):
        return y.ndim, y.shape[:axis], y.shape[axis + 1 :]

    draw.take(lambda y: others(y) == others(x))
    return f"concatenate {axis}", lambda x, y: np.concatenate([x, y], axis)


def einsum(subscripts, *arrays):
    """NumPy's reference, or contractile's own function."""
    dtype = np.result_type(*(x.dtype for x in arrays))
    if any(isinstance(x, ct.Array) for x in arrays):
        return ct.einsum(subscripts, *arrays, dtype=dtype)
    return np.einsum(subscripts, *(x.astype(dtype) for x in arrays))


def contraction(draw):
    arrays = [draw.take() for _ in range(draw.one([1, 2, 2, 2, 3]))]
    lengths, terms = {}, []
    for x in arrays:
        term = ""
        for n in x.shape:
            known = [label for label in lengths if lengths[label] == n]
            known = [label for label in known if label not in term or draw.chance(0.1)]
            fresh = chr(ord("a") + len(lengths))
            term += draw.one(known) if known and draw.chance(0.7) else fresh
            lengths[term[-1]] = n
        terms.append(term)
    need(np.prod(list(lengths.values()), dtype=float) <= 200 * draw.most_elements)
    counts = {label: "".join(terms).count(label) for label in lengths}
    kept = [x for x in lengths if draw.chance(0.85 if counts[x] == 1 else 0.25)]
    subscripts = f"{','.join(terms)}->{''.join(draw.rng.permutation(kept))}"
    if draw.chance(0.3):
        return f"np.einsum {subscripts}", lambda *xs: np.einsum(subscripts, *xs)
    return f"einsum {subscripts}", lambda *xs: einsum(subscripts, *xs)


def linear(x, weight):
    if isinstance(x, ct.Array):
        dtype = np.result_type(x.dtype, weight.dtype)
        return ct.linear(x, weight, weight[:, 0], dtype=dtype)
    return x @ weight.T + weight[:, 0]


def product(draw):
    x = draw.take(np.size)
    need(x.ndim)
    if draw.chance(0.25):
        return draw.one(
            [
                ("gram", lambda x: x.swapaxes(-1, -2) @ x),
                ("trace", np.trace),
                ("outer", lambda x: np.outer(x[..., 0], x[0])),
            ]
        )
    if draw.chance(0.4):
        draw.take(lambda y: y.ndim == 2 and y.shape[1] == x.shape[-1])
        return draw.one([("@ T", lambda x, y: x @ y.T), ("linear", linear)])
    y = draw.take(lambda y: y.ndim and y.shape[-2:][0] == x.shape[-1])
    axes = [-1], [max(0, y.ndim - 2)]
    return draw.one(
        [
            ("@", operator.matmul),
            ("dot", np.dot),
            ("tensordot", lambda x, y: np.tensordot(x, y, axes)),
        ]
    )


REDUCTIONS = ["sum"] * 3 + ["mean", "max"] * 2 + ["var", "std", "min", "norm"]
REDUCTIONS += ["argmin", "argmax", "any", "all"]


def _reducer(draw):
    name = draw.one(REDUCTIONS)
    abrupt = name in ("argmin", "argmax", "any", "all")
    # A root magnifies the errors of a variance near zero.
    x = draw.take(
        real if name[-3:] in ("min", "max") else np.shape, abrupt or name == "std"
    )
    draw.rounds = name in ("mean", "var", "std", "norm")
    if name == "norm":
        axis, order = draw.axis(x), draw.one([None, 1, np.inf])
        need(x.size)
        return f"norm {order} {axis}", lambda x, **k: np.linalg.norm(
            x, order, axis, **k
        )
    axis = draw.axes(x)
    more = {"ddof": 1} if name in ("var", "std") and draw.chance(0.3) else {}
    if name not in ("any", "all") and draw.chance(0.35):
        name = f"nan{name}"
    elif draw.chance(0.5):
        return f".{name} {axis} {more}", lambda x, **k: getattr(x, name)(
            axis, **more, **k
        )
    return f"{name} {axis} {more}", lambda x, **k: getattr(np, name)(
        x, axis, **more, **k
    )


def reduction(draw):
    name, reduce = _reducer(draw)
    keepdims = draw.chance(0.3)
    return name, lambda x: reduce(x, keepdims=keepdims)


def broadcast_back(draw):
    name, reduce = _reducer(draw)
    combine = draw.one([operator.sub, operator.mul])
    return f"{combine.__name__} its {name}", lambda x: combine(
        x, reduce(x, keepdims=True)
    )


def top(name, x, k, axis):
    """Dask's ``topk`` or ``argtopk``. NaN is the largest; of equals, the first wins."""
    if isinstance(x, ct.Array):
        return getattr(x, name)(k, axis)
    keys = np.nan_to_num(x.astype("f8"), nan=np.inf)
    order = np.argsort(-keys if k > 0 else keys, axis, stable=True)
    order = order.take(range(abs(k)), axis)
    return order if name == "argtopk" else np.take_along_axis(x, order, axis)


def best(draw):
    name = draw.one(["topk", "argtopk"])
    x = draw.take(lambda x: real(x) and x.size, exact=name == "argtopk")
    axis = draw.axis(x)
    k = draw.integer(1, min(4, x.shape[axis])) * draw.one([1, -1])
    return f"{name} {k} {axis}", lambda x: top(name, x, k, axis)


def gufunc(function, signature, *arrays):
    """Call one of NumPy's functions as it is, or through ``ct.apply_gufunc``."""
    if all(isinstance(x, np.ndarray | np.generic) for x in arrays):
        return function(*arrays)
    tried = function(*(np.ones((1,) * x.ndim, x.dtype) for x in arrays))
    dtypes = [x.dtype for x in tried] if isinstance(tried, tuple) else tried.dtype
    return ct.apply_gufunc(function, signature, *arrays, output_dtypes=dtypes)


def parts_mixed(x):
    fraction, integer = gufunc(np.modf, "()->(),()", x)
    return fraction - 2 * integer


def core_function(draw):
    if draw.chance(0.2):
        draw.take(real, exact=True)
        return "modf", parts_mixed
    x = draw.take(lambda x: real(x) and x.ndim and x.size)
    if draw.chance(0.4):
        return "sort", partial(gufunc, np.sort, "(n)->(n)")
    if x.ndim > 1 and draw.chance(0.3):
        return "mT", partial(gufunc, np.matrix_transpose, "(m,n)->(n,m)")
    draw.take(lambda y: y.shape[-1:] == x.shape[-1:] and broadcasts(x.shape)(y))
    return "vecdot", partial(gufunc, np.vecdot, "(n),(n)->()")


GROUPINGS = ["sum", "count", "mean", "var", "std", "min", "max"]
EMPTY_GROUPS = dict(sum=0, count=0, prod=1, any=False, all=True, argmin=-1, argmax=-1)  # noqa: C408


def by_groups(x, labels, how, size, axis):
    """What ``ct.group_reduce`` should give, by NumPy's reduction of each group."""
    name = how.removeprefix("nan")
    inexact = x.dtype if x.dtype.kind in "fc" else np.dtype("f8")
    dtype = {
        **dict.fromkeys(["sum", "prod"], x[:0].sum().dtype),
        **dict.fromkeys(["count", "argmin", "argmax"], "i8"),
        **dict.fromkeys(["any", "all"], bool),
        **dict.fromkeys(["var", "std"], np.finfo(inexact).dtype),
    }.get(name, inexact)
    if x.dtype.kind in "fc":
        x = x.astype(np.promote_types(x.dtype, "f8"))
    x = np.moveaxis(x, axis, 0)
    result = np.full((size, *x.shape[1:]), EMPTY_GROUPS.get(name, np.nan), dtype)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for group in np.unique(labels[labels >= 0]):
            rows = x[labels == group]
            present = ~np.isnan(rows) | (how == name)
            if name == "count":
                value = present.sum(0)
            elif name in ("any", "all"):
                value = getattr(np, name)(rows, 0, where=present)
            elif name in ("first", "last"):
                step = 1 if name == "first" else -1
                at = present[::step].argmax(0, keepdims=True)
                value = np.take_along_axis(rows[::step], at, 0)[0]
            elif name in ("argmin", "argmax"):
                some = present.any(0)
                at = getattr(np, how)(np.where(some, rows, 0), 0)
                value = np.where(some, np.flatnonzero(labels == group)[at], -1)
            else:
                value = getattr(np, how)(rows, 0)
            result[int(group)] = value
    return np.moveaxis(result, 0, axis)


def grouped(draw):
    name = draw.one(GROUPINGS)
    how = draw.one(["", "nan"]) + name
    x = draw.take(lambda x: x.ndim and (real(x) or name[0] != "m"), name == "std")
    axis, size = draw.axis(x), draw.one(draw.lengths)
    draw.rounds = name in ("mean", "var", "std")

    def reduce(x, labels):
        function = by_groups if isinstance(x, np.ndarray) else ct.group_reduce
        return function(x, labels, how, size=size, axis=axis)

    name = f"{how} of {size} groups along {axis}"
    if draw.chance(0.4):
        labels = draw.rng.integers(-1, size, x.shape[axis])
        return name, lambda x: reduce(x, labels)
    # The labels are computed from another array, as in k-means.
    draw.take(lambda y: real(y) and y.size and y.shape[:1] == (x.shape[axis],), True)

    def labels_from(y):
        top = np.nan_to_num(y).max(tuple(range(1, y.ndim))).astype("i8")
        return top % (size + 1) - 1

    return f"{name}, by labels", lambda x, y: reduce(x, labels_from(y))


def selection(draw):
    mask = draw.take(lambda x: real(x) and x.ndim and x.size, exact=True)
    if draw.chance(0.5):
        draw.take(lambda x: x.shape == mask.shape)
        return "masked", lambda mask, x: x[mask > 0]
    axis = draw.axis(mask)
    return draw.one(
        [
            ("argwhere", lambda x: np.argwhere(x > 1)),
            (f"nonzero {axis}", lambda x: np.nonzero(x)[axis]),
        ]
    )


def gathered(draw):
    """A table at indices that the program computes, of which some are negative."""
    x = draw.take(lambda x: x.ndim and x.size)
    axis, along = draw.axis(x), draw.chance(0.35)
    n = x.shape[axis]

    def suits(y):
        others = np.delete(x.shape, axis), np.delete(y.shape or 0, axis % (y.ndim or 1))
        fits = y.ndim == x.ndim and all(np.equal(*others) | (np.minimum(*others) == 1))
        return real(y) and (fits or not along)

    draw.take(suits, exact=True)

    def places(y):
        return np.nan_to_num(y).astype("i4") % (2 * n) - n

    if along:
        return f"take along {axis}", lambda x, y: np.take_along_axis(x, places(y), axis)
    return f"take {axis}", lambda x, y: np.take(x, places(y), axis)


def windowed(draw):
    x = draw.take(lambda x: x.ndim and x.size)
    axes = tuple(draw.axis(x) for _ in range(draw.one([1, 1, 2])))
    lengths = tuple(draw.integer(1, min(4, x.shape[axis])) for axis in axes)
    return f"windows {lengths} {axes}", lambda x: sliding_window_view(x, lengths, axes)


def scanned(draw):
    x = draw.take(lambda x: real(x) and x.ndim and x.size, exact=True)
    axis, ufunc = draw.axis(x), draw.one([np.add, np.maximum, np.fmin])
    return f"{ufunc.__name__}.accumulate {axis}", lambda x: ufunc.accumulate(x, axis)


KINDS = [
    *(index, view, unary, binary, binary, permuted_use, join, with_parameter),
    *(contraction, contraction, product, product),
    *(reduction, reduction, broadcast_back, best),
    *(core_function, grouped, gathered, windowed, scanned),
]
