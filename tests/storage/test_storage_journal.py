"""What tasks leave for a later run: the journal and scratch arrays."""

import os
import shutil
import stat

import numpy as np
import pytest
from storage_support import assert_reads, assert_same, copied, read, sample

from contractile.storage import Journal, Scratch
from contractile.storage.places import place
from contractile.storage.regions import whole

VALUES = sample((3, 4))
REGION = ((2, 5), (0, 4))


@pytest.fixture
def journal(tmp_path):
    return Journal(place(tmp_path))


def test_marks_are_seen_by_a_later_run(journal):
    journal.mark([])
    assert not journal.has_work()
    journal.mark([((np.int64(4), 8),), ((0, 4),)])
    copied(journal).mark([((0, 4),)])
    later = Journal(journal.folder)
    assert later.has_work()
    assert later.finished() == [((0, 4),), ((4, 8),)]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-3], lambda data: bytes(len(data))],
    ids=["empty", "cut short", "zeros"],
)
def test_entries_damaged_by_a_crash_count_as_absent(journal, damage, tmp_path):
    journal.mark([REGION])
    journal.save_partial("tile", "task", REGION, [((0, 5),)], VALUES)
    for file in tmp_path.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    journal.mark([((0, 2), (0, 4))])
    assert journal.finished() == [((0, 2), (0, 4))]
    assert journal.partials("tile") == []


@pytest.mark.parametrize(
    "values",
    [sample((), "c8"), sample((6, 5), "?")[::2].T, sample((300, 700)).T],
    ids=["scalar", "strided", "large"],
)
def test_partial_sum_comes_back(journal, values):
    boxes = (((0, 5), (0, 2)), ((7, 9), (0, 2)))
    journal.save_partial("tile", "task", whole(values.shape), boxes, values)
    assert journal.has_work()
    assert journal.partials("another tile") == []
    (partial,) = Journal(journal.folder).partials("tile")
    assert (partial.region, partial.boxes) == (whole(values.shape), boxes)
    assert_reads(copied(partial.source), values)


def test_a_task_replaces_its_own_sum(journal, tmp_path):
    journal.save_partial("tile", "task", REGION, [((0, 5),)], VALUES)
    (old,) = journal.partials("tile")
    copied(journal).save_partial("tile", "task", REGION, [((0, 9),)], 2 * VALUES)
    (new,) = journal.partials("tile")
    assert_same(read(new.source), 2 * VALUES)
    assert len(os.listdir(tmp_path)) == 1
    with pytest.raises(ValueError, match="has changed"):
        read(old.source)


def test_no_term_is_counted_twice(journal):
    for task, box in enumerate([(0, 4), (2, 10), (10, 12), (11, 12), (0, 2)]):
        journal.save_partial("tile", str(task), REGION, [(box,)], VALUES)
    kept = sorted(partial.boxes[0][0] for partial in journal.partials("tile"))
    assert kept == [(0, 2), (2, 10), (10, 12)]


def test_a_run_drops_only_its_own_sums(journal):
    journal.save_partial("tile", "task", REGION, [((0, 5),)], VALUES)
    later = Journal(journal.folder)
    later.save_partial("tile", "task", REGION, [((5, 9),)], VALUES)
    later.drop_partials("tile", ["task", "absent"])
    assert [partial.boxes for partial in later.partials("tile")] == [(((0, 5),),)]


def test_failed_write_keeps_the_earlier_file(tmp_path):
    file = place(tmp_path / "sum")
    file.write(b"earlier")
    with pytest.raises(OSError, match="disk full"), file.create() as stream:
        stream.write(b"half")
        assert place(tmp_path).names() == ["sum"]
        raise OSError("disk full")
    assert (file.read(), os.listdir(tmp_path)) == (b"earlier", ["sum"])


@pytest.mark.parametrize("several_hosts", [False, True])
@pytest.mark.parametrize("shape", [(), (0, 2), (5, 6), (600, 700)], ids=str)
def test_scratch_array_lasts_until_removed(several_hosts, shape, tmp_path):
    values, scratch = sample(shape), Scratch(str(tmp_path), "job")
    assert os.listdir(tmp_path) == []
    target, source, journal = scratch.array("t", shape, "f8", several_hosts)
    assert (target.cells, target.overhead) == Scratch.layout(
        shape, "f8", scratch.form(several_hosts)
    )
    assert stat.S_IMODE((tmp_path / "contractile-job").stat().st_mode) == 0o700
    copied(target).write(whole(shape), values)
    journal.mark([whole(shape)])
    assert_reads(copied(source), values, 3)

    _, source, journal = Scratch(str(tmp_path), "job").array(
        "t", shape, "f8", several_hosts
    )
    assert journal.finished() == [whole(shape)]
    assert_same(read(source), values)
    assert scratch.array("u", shape, "f8", several_hosts)[2].finished() == []
    scratch.remove()
    with pytest.raises(FileNotFoundError, match="cannot write"):
        target.write(whole(shape), values)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("several_hosts", "lost", "purge"),
    [
        (False, "data", os.unlink),
        (False, "data", lambda path: os.truncate(path, 8)),
        (True, "data", shutil.rmtree),
        (True, "data/c/0/0", os.unlink),
    ],
)
def test_purged_scratch_is_not_vouched_for(several_hosts, lost, purge, tmp_path):
    scratch = Scratch(str(tmp_path), "job")
    target, _, journal = scratch.array("t", VALUES.shape, "f8", several_hosts)
    target.write(whole(VALUES.shape), VALUES)
    journal.mark([whole(VALUES.shape)])
    purge(next(tmp_path.glob(f"contractile-job/*/{lost}")))
    assert scratch.array("t", VALUES.shape, "f8", several_hosts)[2].finished() == []


def test_scratch_must_be_a_folder(tmp_path):
    with pytest.raises(ValueError, match="must be a folder"):
        Scratch("http://127.0.0.1:9/scratch", "job")
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="cannot write scratch storage"):
        Scratch(str(tmp_path / "file"), "job").array("t", (2,), "f8", False)
