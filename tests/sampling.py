"""Splits costly cases between ``make test`` and ``make test-slow``."""

import pytest


def slow(case):
    values = case if isinstance(case, tuple) else (case,)
    return pytest.param(*values, marks=pytest.mark.slow)


def one_in(count, cases):
    """Leave all but one in so many cases to ``make test-slow``."""
    return [slow(case) if n % count else case for n, case in enumerate(cases)]
