"""Names with control characters, or bytes that are not UTF-8, are shown escaped."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import contractile as ct
from contractile.cli import main
from contractile.escaping import printable

NAMES = {
    os.fsdecode(b"caf\xe9"): r"caf\xe9",
    "a\x1b]0;title\x07\nb\x9b\u202ec": r"a\x1b]0;title\x07\x0ab\u009b\u202ec",
}
A = np.arange(4.0).reshape(2, 2)
odd_names = pytest.mark.parametrize("name", NAMES, ids=["latin-1", "controls"])
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs any file name")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_shown(text, name):
    assert NAMES[name] in text
    assert all(line.isprintable() for line in text.split("\n"))


def test_ordinary_names_are_left_alone():
    name = "données/温度\u3000a\u200cb \\ 'x'.npy"
    assert printable(name) == name


@odd_names
def test_plans(name):
    np.save(f"{name}.npy", A)
    plan = ct.explain(ct.matmul(f"{name}.npy", A))
    assert_shown(str(plan), name)
    assert_shown(plan._repr_html_(), name)


@odd_names
@pytest.mark.parametrize("suffix", [".npy", ".zarr", ".nc"])
def test_a_job_runs_and_resumes_with_such_names_everywhere(name, suffix, capsys):
    os.mkdir(name)
    first, second, output = f"{name}/{name}.npy", f"{name}/b.zarr", f"{name}/c{suffix}"
    np.save(first, A)
    zarr.save_array(second, A)
    job = ["matmul", first, second, "-o", output, "--html", f"{name}.html"]
    for _ in range(2):
        assert main([*job, "--resume", "--job-id", name, "--scratch", name]) == 0
        assert_shown("".join(capsys.readouterr()), name)
    assert_shown(Path(f"{name}.html").read_text(encoding="utf-8"), name)
    stored = ct.open(f"{output}:result" if suffix == ".nc" else output)
    np.testing.assert_array_equal(stored.compute(), A @ A)

    assert main(job) == 2  # The output exists.
    assert_shown(capsys.readouterr().err, name)
    assert main(["matmul", first, first, "--dry-run", "--json"]) == 0
    printed = capsys.readouterr().out
    assert printed.isascii() and "\x1b" not in printed
    assert json.loads(printed)["files"] == [os.path.realpath(first)]


@odd_names
@pytest.mark.parametrize("rest", [[], ["b.npy", "--dry-run"]], ids=["info", "job"])
def test_errors(name, rest, capsys):
    assert main(["matmul" if rest else "info", f"{name}.npy", *rest]) == 2
    out, err = capsys.readouterr()
    assert_shown(out + err, name)
    assert err.count("\n") == 1


def test_names_inside_a_file(capsys):
    name = list(NAMES)[1]
    group = zarr.open_group("g.zarr", mode="w")
    group.create_array(name, data=A, dimension_names=[name, "y"])
    group.create_array("other", data=A)
    assert main(["info", "g.zarr"]) == 0
    out = capsys.readouterr().out
    assert_shown(out, name)
    heading, *rows = out.splitlines()
    assert {row.index("float64") for row in rows} == {heading.index("dtype")}
    assert main(["matmul", "g.zarr", "g.zarr", "--dry-run"]) == 2
    assert_shown(capsys.readouterr().err, name)


def test_letters_that_the_terminal_lacks():
    np.save("温.npy", A)
    job = [
        sys.executable,
        "-m",
        "contractile",
        "matmul",
        "温.npy",
        "温.npy",
        "--dry-run",
    ]
    printed = subprocess.check_output(
        job, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert rb"\u6e29.npy" in printed
