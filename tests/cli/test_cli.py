"""The command, on files, as people type it."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import zarr

import contractile as ct
from contractile.cli import main
from contractile.cli.arguments import SUBCOMMANDS

COMMAND = [sys.executable, "-m", "contractile"]
SHAPES = {
    "a": (5, 7),
    "b": (7, 11),
    "x": (5, 11),
    "t": (5, 7, 11),
    "w": (2, 7, 11),
    "v": (11,),
    "o": (2,),
    "p": (3, 13),
    "q": (3, 13),
    "one": (1, 11),
}
rng = np.random.default_rng(0)
ARRAYS = {name: rng.standard_normal(shape) for name, shape in SHAPES.items()}
a, b, x, t, w, v, o, p, q, one = ARRAYS.values()
BILINEAR = np.einsum("bi,oij,bj->bo", a, w, x)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in ARRAYS.items():
        np.save(f"{name}.npy", array)
    zarr.create_array("b.zarr", data=b, chunks=(3, 4))


def run(line):
    return main(shlex.split(line))


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


RESULTS = {
    "einsum ik,kj->ij a.npy b.zarr": a @ b,
    "einsum ik,kj a.npy --optimize false b.npy --threads 1": a @ b,
    "einsum ...k,kj->j... a.npy b.npy --optimize greedy": (a @ b).T,
    "einsum ni,nj->ij a.npy a.npy": a.T @ a,
    "einsum i,i-> v.npy v.npy": v @ v,
    "matmul a.npy b.npy --memory 200MB --scratch .": a @ b,
    "tensordot t.npy b.npy": np.tensordot(t, b),
    "tensordot a.npy b.npy --axes 1": a @ b,
    "tensordot a.npy b.npy --axes '[[1],[0]]'": a @ b,
    "tensordot a.npy b.npy --axes '(-1, 0)'": a @ b,
    "tensordot a.npy b.npy --axes -1:0": a @ b,
    "tensordot t.npy w.npy --axes -1,-2:2,1": np.tensordot(t, w, [[2, 1], [2, 1]]),
    "tensordot v.npy o.npy --axes :": np.outer(v, o),
    "tensordot a.npy one.npy --axes 1": a.sum(1, keepdims=True) @ one,
    "linear x.npy b.npy": x @ b.T,
    "bilinear a.npy x.npy w.npy o.npy": BILINEAR + o,
    "trilinear a.npy w.npy x.npy --expand1 1,3 --expand2 0 --expand3 '[1, 2]' "
    "--sumdim -2,-1 --unroll-dim 1": BILINEAR,
    "trilinear v.npy v.npy v.npy --expand1 '' --expand2 [] --sumdim=": v**3,
    "cross p.npy q.npy --axis -2": np.cross(p, q, axis=0),
}


@pytest.mark.parametrize("line", RESULTS)
def test_every_subcommand_gives_numpys_answer(line):
    assert run(f"{line} -o out.npy") == 0
    np.testing.assert_allclose(np.load("out.npy"), RESULTS[line], strict=True)


def test_linear_adds_its_bias():
    np.save("weight.npy", b.T)
    assert run("linear a.npy weight.npy v.npy -o y.zarr") == 0
    np.testing.assert_allclose(zarr.open_array("y.zarr")[...], a @ b + v)


def test_subscripts_may_start_with_the_arrow():
    np.save("s.npy", 3.0)
    assert run("einsum -> s.npy -o out.npy") == 0
    assert np.load("out.npy") == 3


def test_dtype_and_casting():
    line = "einsum ik,kj a.npy b.npy -o c.npy --dtype float32 --casting same_kind"
    assert run(line) == 0
    expected = (a @ b).astype("float32")
    np.testing.assert_allclose(np.load("c.npy"), expected, atol=1e-5, strict=True)


def test_a_run_shows_its_plan_and_summary_unless_quiet(capsys):
    assert run("einsum ik,kj->ij a.npy b.npy -o c.npy") == 0
    out, err = capsys.readouterr()
    assert "ik,kj->ij" in out
    assert "FLOP/s" in err
    assert run("einsum ik,kj->ij a.npy b.npy -o d.npy --quiet") == 0
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("output", ["", "-o c.zarr"])
def test_a_dry_run_prints_the_plan_and_changes_nothing(output, capsys):
    before = snapshot()
    assert run(f"matmul a.npy b.npy {output} --dry-run --json") == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["flops"] == 2 * 5 * 7 * 11
    assert {"tasks", "bytes_moved", "peak_memory"} <= set(plan)
    assert run(f"matmul a.npy b.npy {output} --dry-run --threads 3 --memory 750MB") == 0
    out = capsys.readouterr().out
    assert "3 threads" in out
    assert "750 MB" in out
    assert snapshot() == before


def test_html_writes_the_plans_page():
    assert run("einsum ik,kj->ij a.npy b.npy --dry-run --html plan.html") == 0
    assert "ik,kj-&gt;ij" in Path("plan.html").read_text("utf-8")


def test_overwrite_replaces_the_output():
    assert run("matmul a.npy b.npy -o x.npy --overwrite") == 0
    np.testing.assert_allclose(np.load("x.npy"), a @ b)


REFUSALS = {
    "": "SUBCOMMAND",
    "multiply a.npy b.npy": "invalid choice",
    "matmul a.npy b.npy": "-o",
    "matmul a.npy -o c.npy": "takes the inputs A B, but got 1",
    "linear a.npy a.npy a.npy a.npy -o c.npy": "but got 4",
    "matmul a.npy missing.npy -o c.npy": "missing.npy",
    "matmul a.npy cut.npy -o c.npy": "cut.npy",
    "matmul a.npy a.npy -o c.npy --html plan.html": "7",
    "matmul a.npy b.npy -o x.npy --html plan.html": "--overwrite",
    "matmul a.npy b.npy -o a.npy --overwrite": "a.npy",
    "matmul a.npy b.npy -o c.txt": "c.txt",
    "matmul a.npy b.npy -o c.npy --html a.npy": ".html",
    "matmul a.npy b.npy -o c.npy --memory lots": "lots",
    "matmul a.npy b.npy -o c.npy --memory 10": "smallest",
    "matmul a.npy b.npy -o c.npy --dtype real": "'real' is not a NumPy dtype",
    "matmul a.npy b.npy -o c.npy --threads 0": "1 or more",
    "matmul a.npy b.npy -o c.npy --slurm --scheduler-file s.json": "not allowed",
    "matmul a.npy b.npy -o c.npy --workers 2 --scheduler-file s.json": "running",
    "einsum ik,kj- a.npy b.npy -o c.npy": "Quote the subscripts",
    "einsum ik,kj->iz a.npy b.npy -o c.npy": "'z'",
    "einsum ik,kj->ij a.npy -o c.npy": "operand",
    "einsum ik,kj->ij a.npy b.npy -o c.npy --optimize best": "best",
    "tensordot a.npy b.npy -o c.npy --axes 1,0": "1,2:0,1",
    "tensordot a.npy one.npy -o c.npy --axes 1 --no-broadcast": "7",
    "trilinear v.npy v.npy v.npy -o c.npy --sumdim last": "'last'",
    "cross p.npy q.npy -o c.npy --axis 5": "axis 5",
}


@pytest.mark.parametrize("line", REFUSALS)
def test_bad_input_gets_one_message_and_changes_no_file(line, capsys):
    Path("cut.npy").write_bytes(Path("b.npy").read_bytes()[:-40])
    before = snapshot()
    assert run(line) == 2
    out, err = capsys.readouterr()
    assert out == ""
    (message,) = err.splitlines()
    assert message.startswith("contractile: error: ")
    assert REFUSALS[line] in message
    assert snapshot() == before


def test_a_warning_is_one_plain_line(capsys):
    np.save("g.npy", np.ones((3, 3), "int8"))
    assert run("matmul g.npy g.npy -o c.npy -q") == 0
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("contractile: warning: ")
    assert "--dtype" in message


@pytest.mark.parametrize("name", ["", *SUBCOMMANDS])
def test_help_has_examples(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        run(f"{name} --help")
    assert f"  contractile {name}" in capsys.readouterr().out.split("example")[-1]


def test_the_module_runs_as_the_command():
    printed = subprocess.check_output([*COMMAND, "--version"], text=True)
    assert printed == f"contractile {version('contractile')}\n"


def test_workers_are_started_and_used(capsys):
    assert run("matmul a.npy b.zarr -o c.zarr --workers 2 --threads 1") == 0
    assert "2 workers" in capsys.readouterr().out
    np.testing.assert_allclose(zarr.open_array("c.zarr")[...], a @ b)


def test_a_running_cluster_is_used_and_left_running(monkeypatch):
    with ct.cluster(workers=2, threads=1) as client:
        client.write_scheduler_file("s.json")
        tls, security = "DASK_DISTRIBUTED__COMM__TLS__", client.security
        monkeypatch.setenv(f"{tls}CA_FILE", security.tls_ca_file)
        monkeypatch.setenv(f"{tls}CLIENT__CERT", security.tls_client_cert)
        monkeypatch.setenv(f"{tls}CLIENT__KEY", security.tls_client_key)
        ways = [
            ["--scheduler", client.scheduler.address],
            ["--scheduler-file", "s.json"],
        ]
        for flags in ways:
            line = [*COMMAND, "matmul", "a.npy", "b.npy", "-o", "c.npy", *flags]
            assert "2 workers" in subprocess.check_output(line, text=True)
            np.testing.assert_allclose(np.load("c.npy"), a @ b)
            os.remove("c.npy")
        assert client.submit(abs, -1).result() == 1


def test_sigterm_gives_status_75_and_resume_finishes():
    big = rng.random((4000, 4000), "float32")
    np.save("big.npy", big)
    line = "matmul big.npy big.npy -o c.zarr --threads 1 --memory 100MB --resume -q"
    before = set(Path().rglob("*"))
    with subprocess.Popen(
        [*COMMAND, *line.split()], stderr=subprocess.PIPE, text=True
    ) as job:
        while job.poll() is None and set(Path().rglob("*")) == before:
            time.sleep(0.01)
        job.send_signal(signal.SIGTERM)
        (message,) = job.communicate()[1].splitlines()
    assert job.returncode == 75
    assert "--resume" in message
    assert not Path("c.zarr").exists()
    assert run(line) == 0
    result = zarr.open_array("c.zarr")[::97]
    np.testing.assert_allclose(result, big[::97] @ big, rtol=1e-4)
