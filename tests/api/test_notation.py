"""Subscripts and shapes become a Contraction in which a label has one length."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import assert_same, equations, seeded

from contractile.notation import (
    from_sublists,
    from_subscripts,
    from_terms,
    spare_labels,
)

FLOAT = np.dtype("float64")


@pytest.mark.parametrize(
    ("subscripts", "shapes", "stated", "shape"),
    [
        ("ik,kj->ij", [(2, 3), (3, 5)], "ik,kj->ij", (2, 5)),
        (" i k , k j -> j i ", [(2, 3), (3, 5)], "ik,kj->ji", (5, 2)),
        # An implicit output is sorted, capitals first.
        ("ja,aB", [(2, 3), (3, 5)], "ja,aB->Bj", (5, 2)),
        ("ii", [(3, 3)], "ii->", ()),
        ("ii->i", [(3, 3)], "ii->i", (3,)),
        (",i", [(), (3,)], ",i->i", (3,)),
        ("", [()], "->", ()),
        ("λμ,μ", [(2, 3), (3,)], "λμ,μ->λ", (2,)),
        # The ellipsis comes first, takes unused letters and aligns at its end.
        ("a...,...", [(2, 3, 5), (5,)], "abc,c->bca", (3, 5, 2)),
        ("i...j->j...i", [(2, 3, 5)], "iaj->jai", (5, 3, 2)),
        ("...i->i", [(2, 3)], "ai->i", (3,)),
        ("i->...i", [(3,)], "i->i", (3,)),
        # An axis that broadcasts gets a label of its own.
        ("ij,ij->ij", [(1, 3), (2, 1)], "Ij,iJ->ij", (2, 3)),
        ("iI,i->I", [(1, 3), (2,)], "aI,i->I", (3,)),
        ("ii,i->i", [(1, 1), (2,)], "II,i->i", (2,)),
        ("i,i->i", [(1,), (0,)], "I,i->i", (0,)),
        ("i,i->i", [(1,), (1,)], "i,i->i", (1,)),
    ],
)
def test_subscripts(subscripts, shapes, stated, shape):
    contraction = from_subscripts(subscripts, shapes, FLOAT)
    assert (str(contraction), contraction.shape) == (stated, shape)


@seeded(300)
@given(equations())
def test_the_statement_means_what_numpy_means(equation):
    subscripts, shapes = equation
    contraction = from_subscripts(subscripts, shapes, FLOAT)
    for term, shape in zip(contraction.inputs, shapes, strict=True):
        assert tuple(contraction.size[label] for label in term) == shape
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-3, 4, shape) for shape in shapes]
    assert_same(np.einsum(str(contraction), *arrays), np.einsum(subscripts, *arrays))


@seeded(500)
@given(
    st.lists(st.sampled_from([*"iij,.->1 ", "...", "->"]), max_size=7).map("".join),
    st.lists(st.lists(st.integers(1, 3), max_size=2), min_size=1, max_size=2),
)
def test_any_text_is_stated_as_in_numpy_or_refused_clearly(subscripts, shapes):
    try:
        expected = np.einsum(subscripts, *map(np.ones, shapes)).shape
    except ValueError as error:
        if "no '...' ellipsis provided" in str(error) and "output" in str(error):
            return  # Here the ellipsis is summed instead.
        with pytest.raises(ValueError, match=r"^einsum '.*': \S"):
            from_subscripts(subscripts, shapes, FLOAT)
    else:
        assert from_subscripts(subscripts, shapes, FLOAT).shape == expected


def test_integer_labels_are_sorted_as_numbers():
    contraction = from_sublists([[100, 3], [3, 9]], None, [(2, 3), (3, 5)], FLOAT)
    assert str(contraction) == "100 3,3 9->9 100"


def test_a_label_in_the_output_alone_has_length_one():
    contraction = from_terms([("i",)], ("u", "i"), [(3,)], FLOAT, ["x"])
    assert contraction.shape == (1, 3)


def test_spare_labels_never_run_out_or_collide():
    labels = spare_labels(200, {"a", "x0"})
    assert len(set(labels) - {"a", "x0"}) == 200


def test_errors_open_with_the_operation():
    with pytest.raises(ValueError, match=r"^plan 'i->j': output label 'j'"):
        from_subscripts("i->j", [(2,)], FLOAT, "plan")
    with pytest.raises(TypeError, match=r"^plan: subscripts must be a string.*tuple"):
        from_subscripts((2, 3), [], FLOAT, "plan")
