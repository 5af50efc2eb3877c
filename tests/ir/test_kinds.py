"""The protocol of a kind of node, and programs as text."""

from dataclasses import dataclass

import numpy as np
import pytest

import contractile as ct
from contractile.dask_interop import as_lazy
from contractile.ir import Node, build, in_order, interpreter
from contractile.ir.digests import Digests
from contractile.ir.formula import formula_of, in_place
from contractile.ir.labels import Labels
from contractile.ir.passes.pipeline import rewrite
from contractile.ir.printer import formula_text, program_text
from contractile.ir.reducers import Sum, TopK

X = np.arange(12.0).reshape(3, 4) % 5


@dataclass(frozen=True, eq=False, repr=False)
class Unfinished(Node):
    def facts(self):
        return None


@dataclass(frozen=True, eq=False, repr=False)
class SortedRows(Unfinished):
    has_labels = True
    reduces = True

    def evaluate(self, operand):
        return np.sort(operand, 1)

    def labels(self):
        size = dict(zip("ij", self.shape, strict=True))
        return Labels((("i", "j"),), ("i", "j"), size, whole=("j",))


@pytest.mark.parametrize(
    ("method", "use"),
    [
        ("digest_facts", Digests(lambda _: "").of),
        ("evaluate", interpreter.evaluate),
        ("text", lambda node: program_text([node])),
        ("labels", Node.labels),
    ],
)
def test_a_missing_method_is_named(method, use):
    with pytest.raises(NotImplementedError, match=f"Unfinished .* {method}"):
        use(Unfinished(X.shape, X.dtype, (build.load(X),)))


@pytest.mark.parametrize(
    ("part", "computed"),
    [((range(1, 3), range(4)), (2, 4)), ((range(3), range(2)), (3, 4))],
)
def test_slices_pass_through_a_new_kind_except_along_whole_labels(part, computed):
    node = SortedRows(X.shape, X.dtype, (build.load(X),))
    (root,) = rewrite([build.take(node, part)])
    assert [x.shape for x in in_order([root]) if x.reduces] == [computed]
    wanted = np.sort(X, 1)[np.ix_(*part)]
    np.testing.assert_array_equal(interpreter.evaluate(root), wanted)


def test_rewrites_leave_a_kind_without_labels_whole():
    node = Unfinished(X.shape, X.dtype, (build.load(X),))
    joined = build.concat([build.reshape(node, (12,)), build.load(X[0])], 0)
    assert node in in_order(rewrite([build.take(joined, [range(2, 14)])]))


def test_each_label_has_one_role():
    labels = build.reduce(build.load(X), [1], TopK(2), X.dtype).labels()
    assert (labels.parallel, labels.reduced, labels.whole) == (("i",), ("j",), ("top",))


def test_a_program_prints_one_node_on_each_line():
    x = ct.asarray(X)
    joined = np.concatenate([x[::2], x.T.reshape(3, 4)])
    result = np.nanmax((joined * 2) @ x.T, axis=0)
    assert program_text([as_lazy(result, "").node]).splitlines() == [
        "%0: float64[3, 4] = load ndarray",
        "%1: float64[2, 4] = view %0[0:3:2, 0:4]",
        "%2: float64[4, 3] = view %0 to axes [1, 0]",
        "%3: float64[3, 4] = reshape %2",
        "%4: float64[5, 4] = concat(%1, %3) along axis 0",
        "%5: float64[5, 4] = multiply(%4, 2)",
        "%6: float64[5, 3] = contract(%5, %2) as ik,kj->ij",
        "%7: float64[3] = nanmax of %6 over axes [0]",
        "return %7",
    ]


def test_a_stage_prints_without_what_lies_beneath_its_inputs():
    doubled = build.elementwise(np.multiply, build.load(X), 2)
    total = build.reduce(doubled, [0], Sum(), X.dtype)
    assert program_text([total], inputs={doubled}).splitlines() == [
        "%0: float64[3, 4] = input",
        "%1: float64[4] = sum of %0 over axes [0]",
        "return %1",
    ]


def test_a_formula_prints_on_one_line():
    shifted = build.elementwise(np.subtract, build.load(X), build.load(X[0]))
    formula, _ = formula_of(in_place(build.elementwise(np.exp, shifted)), bool)
    assert formula_text(formula, "ab") == "t0 = subtract(a, b); exp(t0)"
