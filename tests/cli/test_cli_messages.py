"""The command names remedies by their flags, and leaves the user's text alone."""

import warnings
from pathlib import Path

import numpy as np
import pytest

import contractile as ct
from contractile.cli import main

LOOKALIKES = [
    "a memory=1",
    "a resume=True b",
    "pass resume=True (--resume) now",
    "it's with overwrite=True, or job_id= too",
    "this is memory='2GB' only",
    "two  spaces and dtype= 1",
]


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", np.ones((3, 3)))

    def run(*words):
        assert main(["matmul", *words]) == 2
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("name", LOOKALIKES)
def test_missing_input_is_named_as_typed(refusal, name):
    assert f"{name}.npy" in refusal(f"{name}.npy", "a.npy", "-o", "c.npy")


@pytest.mark.parametrize("name", LOOKALIKES)
@pytest.mark.parametrize("reached", ["typed", "linked", "current"])
def test_folder_keeps_its_name_beside_a_remedy(refusal, monkeypatch, name, reached):
    a, folder = str(Path("a.npy").resolve()), Path(name).resolve()
    folder.mkdir()
    np.save(folder / "c.npy", 0)
    Path("link").symlink_to(folder)
    output = {"typed": f"./{name}//c.npy", "linked": "link/c.npy", "current": "c.npy"}
    if reached == "current":
        monkeypatch.chdir(folder)

    message = refusal(a, a, f"--output={output[reached]}")

    ours = message.replace(name, "")
    assert "Pass --overwrite to replace it" in ours
    assert ours.count("--") == 1


def test_name_from_within_a_file_is_unchanged(refusal):
    np.savez("m.npz", **dict.fromkeys(LOOKALIKES, np.ones((3, 3))))
    message = refusal("m.npz", "a.npy", "-o", "c.npy")
    assert [name for name in LOOKALIKES if name not in message] == []


@pytest.mark.parametrize(
    ("advice", "shown"),
    [
        (
            "Pass resume=True (--resume) to go on, or overwrite=True (--overwrite)",
            "Pass --resume to go on, or --overwrite",
        ),
        ("the job's run: pass job_id=, a name", "the job's run: pass --job-id, a name"),
        ("pass a numeric dtype=, such as 'i1'", "pass a numeric --dtype, such as 'i1'"),
        ("the rule 'no'; pass casting='safe'", "the rule 'no'; pass --casting='safe'"),
        ("x  y.npy is slow\n  to read", "x  y.npy is slow to read"),
    ],
)
@pytest.mark.filterwarnings("always")
def test_warnings_name_each_flag_once(refusal, monkeypatch, advice, shown):
    def warn_and_refuse(path):
        warnings.warn(advice, stacklevel=1)
        raise ValueError("no")

    monkeypatch.setattr(ct, "open", warn_and_refuse)
    message = refusal("a.npy", "a.npy", "-o", "c.npy")
    assert message.splitlines()[0] == f"contractile: warning: {shown}"


def test_smallest_budget_is_a_flag(refusal):
    message = refusal("a.npy", "a.npy", "-o", "c.npy", "--memory=10")
    assert "would do is --memory='" in message


@pytest.mark.parametrize(
    "line", ["URL", "einsum URL a.npy --dry-run", "matmul a b --dry-run --html URL"]
)
def test_a_misplaced_url_is_shown_without_its_secrets(
    line, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", np.eye(2))
    url = "http://me:PASSWORD@127.0.0.1:1/a.npy?X-Amz-Signature=SIGNED"
    assert main(line.replace("URL", url).split()) == 2
    said = capsys.readouterr().err
    assert "127.0.0.1:1/a.npy" in said
    assert "PASSWORD" not in said and "SIGNED" not in said
