"""A short run of the fuzzer of generated code, and proof that its guards work."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from guard_pages import Guards
from numpy.lib.stride_tricks import as_strided


def python(*arguments):
    command = [sys.executable, *arguments]
    folder = Path(__file__).parents[1]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_each_kind_of_case_on_each_processor():
    done = python("fuzzing.py", "0", "63")
    assert done.returncode == 0, done.stdout[-200:] + done.stderr


@pytest.mark.parametrize(("at_end", "offset"), [(True, 24), (False, -1)])
def test_reading_one_byte_beyond_a_guarded_array_is_a_crash(at_end, offset):
    code = (
        "import ctypes, guard_pages\n"
        f"array = guard_pages.Guards({at_end}).zeros(3, float)\n"
        f"ctypes.string_at(array.ctypes.data + {offset}, 1)"
    )
    assert python("-c", code).returncode < 0


def test_writing_between_the_elements_of_a_guarded_array_is_noticed():
    guards = Guards(at_end=True)
    as_strided(guards.copy(np.zeros(9)[::2]), (2,), (8,))[1] = 0
    with pytest.raises(AssertionError, match="beside an array"):
        guards.check()
