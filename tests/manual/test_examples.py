"""Each example runs as a user would run it, and checks itself against its field."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run(name, folder):
    command = [sys.executable, EXAMPLES / name]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_mp2_energy_of_water_is_pyscfs(tmp_path):
    printed = run("water_mp2.py", tmp_path)
    ours, theirs = map(float, re.findall(r"(-\d\.\d+) hartree", printed))
    assert abs(ours - theirs) < 1e-9
    assert ours == pytest.approx(-0.275, abs=1e-3)


def test_mean_sea_temperature_is_xarrays(tmp_path):
    assert "all 54 months agree with xarray" in run("sea_temperature.py", tmp_path)


def test_linear_layer_of_a_real_model(tmp_path):
    assert "30522 x 1536 activations agree" in run("linear_layer.py", tmp_path)
