"""The debug log gives the planner's reasons for its orders, cuts and merges."""

import logging
import re

import numpy as np
import pytest
from forcing import forced

import contractile as ct

A = np.broadcast_to(1.0, (3000, 3000))


@pytest.mark.parametrize(
    ("program", "logger", "reason"),
    [
        (lambda a: [(a @ a @ a).sum()], "fusion.materialisation", r"cut at .* s$"),
        (lambda a: [a.sum(0), a.max(0)], "fusion.merging", r"^merge .* s apart$"),
        (lambda a: [ct.einsum("ij,jk,kl", a, a, a)], "order.selection", "chose the"),
        (lambda a: [a.sum(0).reshape(-1, 3)], "lowering.virtual_inputs", "cannot"),
        (lambda a: [a.sum(0).reshape(-1, 3)], "assembly", r"^place .* in memory: "),
        (lambda a: [a[a.argmax()]], "virtual.gathers", "^do not fuse"),
    ],
)
def test_each_decision_has_its_reason(program, logger, reason, caplog):
    with forced(eager=False), caplog.at_level(logging.DEBUG, "contractile"):
        ct.explain(*program(ct.asarray(A)), memory="4GB")
    name = f"contractile.partition.{logger}"
    lines = [x.getMessage() for x in caplog.records if x.name == name]
    assert any(re.search(reason, line) for line in lines), lines
