"""The nodes that random programs build mean what NumPy computes."""

import pytest
from nodes import interpreted, opaque
from programs import random_program

import contractile as ct


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_the_nodes_of_a_program_agree_with_numpy(first):
    for seed in range(first, first + 100):
        program = random_program(seed)
        results = program(map(ct.asarray, program.inputs))
        for result in results:
            assert isinstance(result, ct.Array), f"seed {seed}\n{program}"
            assert not opaque(result), f"seed {seed}\n{program}"
        program.check(map(interpreted, results))


def test_a_program_gives_its_own_values_and_refuses_others():
    for seed in range(20):
        program = random_program(seed)
        program.check(program(program.inputs))
    program = random_program(0)
    with pytest.raises(AssertionError):
        program.check(program([x + x.dtype.type(1) for x in program.inputs]))
