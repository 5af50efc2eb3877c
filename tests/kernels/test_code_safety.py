"""Generated code is run only where the process may, and only from a private cache."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from contractile.kernels.llvm import code_cache

NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="gives files to another user")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache that holds one loop, made under a mask that restricts nothing."""
    monkeypatch.setattr(code_cache, "_chosen", str(tmp_path / "above" / "cache"))
    mask = os.umask(0)
    try:
        code_cache.write("loop", b"code")
    finally:
        os.umask(mask)
    assert code_cache.read("loop") == b"code"
    return tmp_path / "above" / "cache" / "contractile"


def test_a_new_cache_is_private(cache):
    made = [cache / "loop", cache, *cache.parents[:2]]
    assert [stat.S_IMODE(x.stat().st_mode) for x in made] == [0o600, *[0o700] * 3]


@pytest.mark.parametrize("level", [".", "..", "../.."])
@pytest.mark.parametrize(
    "expose",
    [
        pytest.param(lambda path: path.chmod(0o757), id="to all"),
        pytest.param(lambda path: path.chmod(0o770), id="to the group"),
        pytest.param(lambda x: os.chown(x, NOBODY, -1), id="given", marks=as_root),
    ],
)
def test_a_cache_that_another_user_could_change_is_not_used(cache, level, expose):
    expose(cache / level)
    assert code_cache.read("loop") is None
    code_cache.write("other", b"code")
    assert os.listdir(cache) == ["loop"]


def test_a_sticky_folder_may_hold_the_cache_but_not_be_it(cache):
    cache.parent.chmod(0o1777)
    assert code_cache.read("loop") == b"code"
    cache.chmod(0o1777)
    assert code_cache.read("loop") is None


def test_a_file_that_another_user_could_change_is_replaced(cache):
    (cache / "loop").chmod(0o666)
    assert code_cache.read("loop") is None
    code_cache.write("loop", b"new")
    assert code_cache.read("loop") == b"new"


def test_a_link_is_judged_by_where_it_leads(cache, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(cache.parent)
    monkeypatch.setattr(code_cache, "_chosen", str(tmp_path / "link"))
    assert code_cache.read("loop") == b"code"
    cache.parents[2].chmod(0o777)
    assert code_cache.read("loop") is None


def test_the_least_recently_used_code_makes_room_for_new(cache, monkeypatch):
    monkeypatch.setattr(code_cache, "MOST_BYTES", 50_000)
    names = [f"loop_{n:032x}" for n in range(7)]
    (cache / "notes.txt").write_bytes(bytes(100_000))
    (cache / f"{names[0]}.draft").write_bytes(bytes(100))
    os.utime(cache / f"{names[0]}.draft", (0, 0))
    for age, name in enumerate(names[:4], 1):
        code_cache.write(name, bytes(10_000))
        os.utime(cache / name, (age, age))
    assert code_cache.read(names[0]) is not None
    for name in names[4:]:
        code_cache.write(name, bytes(10_000))
    assert set(os.listdir(cache)) == {"loop", "notes.txt", names[0], *names[4:]}


def test_the_setting_chooses_the_folder(tmp_path):
    pytest.importorskip("llvmlite")
    job = "import numpy, contractile as ct; x = ct.asarray(numpy.ones(20_000)); "
    job += "ct.compute(numpy.exp(x[:, None] * x).sum())"
    env = os.environ | {"DASK_CONTRACTILE__CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", job], env=env, check=True)
    assert list((tmp_path / "contractile").glob("loop_*"))


JOB = """
import ctypes, json, sys
from contextlib import nullcontext

def forbid():
    PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
    return ctypes.CDLL(None).prctl(PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0) == 0

where = sys.argv[1]
if where == "driver" and not forbid():
    sys.exit(77)

import dask, numpy as np
import contractile as ct
from measured import reset_peak, status

x = ct.asarray(np.linspace(0, 1, 6000))
result = np.exp(x[:, None] * x).sum()
with ct.cluster(workers=1, threads=1) if where == "worker" else nullcontext() as client:
    if client and not all(client.run(forbid).values()):
        sys.exit(77)

    def there(function):
        return client.submit(function, pure=False).result() if client else function()

    ct.compute(ct.matmul(x[:2], x[:2]), progress=True)
    plan, before = str(ct.explain(result, memory="200MB")), there(reset_peak)
    value = float(ct.compute(result, memory="200MB"))
    peak = there(lambda: status("VmHWM")) - before
print(json.dumps({"plan": plan, "value": value, "peak": peak}))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
@pytest.mark.parametrize("where", ["nowhere", "driver", "worker"])
def test_numpy_runs_where_new_code_is_forbidden(where):
    pytest.importorskip("llvmlite")
    done = subprocess.run(
        [sys.executable, "-c", JOB, where],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    if done.returncode == 77:
        pytest.skip("this kernel has no PR_SET_MDWE")
    assert done.returncode == 0, done.stderr
    found, x = json.loads(done.stdout), np.linspace(0, 1, 6000)
    assert found["value"] == pytest.approx(sum(np.exp(a * x).sum() for a in x))
    assert ("(compiled)" in found["plan"]) == (where == "nowhere")
    assert found["peak"] < 200e6  # The exponentials alone would take 288 MB.
