"""Teams that divide summed labels, and teams on a symmetric result."""

import dask
import numpy as np
import pytest
from forcing import in_teams, planning_with
from strategies import assert_same

import contractile as ct
from contractile.driver import executable_for

X = np.random.default_rng(0).integers(-9, 10, (50, 30)).astype(float)


def in_thirds(sizes):
    return [tuple(-(-n // parts) for n in sizes) for parts in (2, 3, 9)]


def computed_by_teams(lazy):
    with (
        dask.config.set(scheduler="threads", num_workers=4),
        planning_with(in_thirds),
        in_teams(bands=False),
    ):
        *_, stage = executable_for([lazy]).tiled_plan().pipeline.stages
        assert stage.threads == np.prod([*stage.team_parts.values()]) == 4
        return stage, ct.compute(lazy)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: (x * x).sum(),
        lambda x: (-abs(x) - 1).max(),
        lambda x: x.var(),
        lambda x: x[:, :3].argmin(0),
        lambda x: (x > -10).all(),
        lambda x: x[:, :2].T @ x[:, 2],
    ],
    ids=["sum", "max", "var", "argmin", "all", "product"],
)
def test_threads_add_up_totals_of_their_own_where_the_result_is_tiny(program):
    stage, result = computed_by_teams(program(ct.asarray(X)))
    assert set(stage.team_parts) <= set(stage.stage_ir.summed)
    np.testing.assert_allclose(result, program(X), rtol=1e-13)


def test_a_team_shares_the_tiles_of_a_symmetric_result(tmp_path):
    np.save(tmp_path / "x.npy", X)
    z = abs(ct.open(tmp_path / "x.npy")) + 1
    stage, result = computed_by_teams(z.T @ z)
    assert stage.stage_ir.mirror
    assert_same(result, (abs(X) + 1).T @ (abs(X) + 1))
