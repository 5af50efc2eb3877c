"""Install as a user would, and contract two files: `make test-install`.

Each case makes an environment, so the ordinary run does not collect this file.
"""

import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest
import zarr

ROOT = Path(__file__).resolve().parents[1]


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "-o", folder, ROOT], check=True)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("requirement", [wheel, git_url])
def test_the_command_works_with_no_extras(requirement, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")  # It holds the checkout.

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True)

    scripts = tmp_path / "env" / "bin"
    venv.create(scripts.parent, with_pip=True)
    run(scripts / "pip", "install", "-q", "--no-compile", requirement(tmp_path))
    assert list(scripts.parent.glob("lib/*/site-packages/contractile/py.typed"))

    rng = np.random.default_rng(0)
    a, b = rng.random((31, 17)), rng.random((17, 23))
    np.save(tmp_path / "A.npy", a)
    zarr.create_array(tmp_path / "B.zarr", data=b, chunks=(5, 7))
    command = [scripts / "contractile", "einsum", "ik,kj->ij", "A.npy", "B.zarr"]
    run(*command, "-o", "C.zarr", "--html", "plan.html")
    run(*command, "-o", "C.npy", "--workers", "2")
    np.testing.assert_allclose(zarr.open_array(tmp_path / "C.zarr")[...], a @ b)
    np.testing.assert_allclose(np.load(tmp_path / "C.npy"), a @ b)
