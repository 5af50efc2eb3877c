"""PLINK's files, beside bed-reader."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest
from bed_reader import open_bed, to_bed
from budgeted import Usage
from numpy.testing import assert_allclose, assert_array_equal

import contractile as ct
from contractile.storage.formats.plink import bed


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, samples=11, variants=7, seed=0, **tables):
    rng = np.random.default_rng(seed)
    to_bed(name, rng.choice(np.int8([0, 1, 2, -127]), (samples, variants)), tables)
    return open_bed(name).read()


@pytest.mark.parametrize("samples", [1, 2, 3, 4, 5, 8, 13, 63])
def test_any_region_has_the_values_of_bed_reader(samples, monkeypatch):
    monkeypatch.setattr(bed, "_PIECE_BYTES", 5)
    expected, rng = write("g.bed", samples, 9, samples), np.random.default_rng(samples)
    g = ct.open("g.bed")
    assert_array_equal(ct.compute(g), expected, strict=True)
    for _ in range(4):
        index = tuple(slice(*np.sort(rng.integers(n + 1, size=2))) for n in g.shape)
        assert_array_equal(ct.compute(g[index]), expected[index])
    assert_array_equal(ct.compute(g[::-3, [8, 0, 3]]), expected[::-3, [8, 0, 3]])
    stored = ct.compute(ct.open("g.bed", decode=False))
    assert_array_equal(stored, open_bed("g.bed").read(dtype="int8"), strict=True)


def test_chromosomes_are_joined_along_the_variants():
    parts = [write(f"chr{n}.bed", variants=n, seed=n) for n in (1, 2, 10)]
    assert_array_equal(ct.compute(ct.open("chr*.bed")), np.hstack(parts))
    listed = ct.asarray(["chr10.bed", "chr1.bed"])
    assert_array_equal(ct.compute(listed), np.hstack([parts[2], parts[0]]))


def test_files_of_other_samples_are_refused():
    write("a.bed", 3, iid=["x", "y", "z"])
    write("b.bed", 3, iid=["x", "z", "y"])
    with pytest.raises(ValueError, match=r"sample 2 of .*b\.fam is '0 z'.*'0 y'"):
        ct.open(["a.bed", "b.bed"])


def test_cohorts_are_joined_only_if_they_count_the_same_alleles():
    parts = [write("a.bed", 3, 2), write("b.bed", 5, 2)]
    assert_array_equal(ct.compute(ct.open("[ab].bed", axis=0)), np.vstack(parts))
    write("c.bed", 5, 2, allele_1=["A1", "A2"], allele_2=["A2", "A1"])
    with pytest.raises(ValueError, match=r"variant 2 of .*c\.bim"):
        ct.open(["a.bed", "c.bed"], axis=0)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("g.bed", lambda x: x[:-1], "has 23 bytes, but the 11 samples .* need 24"),
        ("g.bed", lambda x: x + b"\0", "has 25 bytes"),
        ("g.bim", lambda x: x + b"1 v 0 1 A C\n", r"8 variants of .*g\.bim"),
        ("g.fam", lambda x: x.partition(b"\n")[2], "more than the 10 samples"),
        ("g.bed", gzip.compress, "is gzipped: .*gzip -dc"),
        ("g.bed", lambda x: x[:2] + b"\x10" + x[3:], "PLINK 2 .*--pfile .*--make-bed"),
        ("g.bed", lambda x: x[:2] + b"\0" + x[3:], "by samples: .*--bfile"),
        ("g.bed", lambda x: b"chr1\t10\t20\n", "genomic intervals"),
        ("g.bed", lambda x: b"", "truncated"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, change, message):
    write("g.bed")
    Path(name).write_bytes(change(Path(name).read_bytes()))
    with pytest.raises(ValueError, match=rf"g\.bed .*{message}"):
        ct.open("g.bed")


def test_other_genotype_files_are_refused_with_their_commands():
    write("g.bed")
    files = {
        "g.bed.gz": (gzip.compress(Path("g.bed").read_bytes()), r"> \S*/g\.bed$"),
        "g.pgen": (b"\x6c\x1b\x10\0", r"plink2 --pfile \S*/g --make-bed"),
        "g.vcf.gz": (gzip.compress(b"##fileformat=VCFv4.2\n"), "plink2 --vcf"),
    }
    for name, (contents, command) in files.items():
        Path(name).write_bytes(contents)
        with pytest.raises(ValueError, match=command):
            ct.open(name)
    os.remove("g.fam")
    with pytest.raises(ValueError, match=r"needs the table .*g\.fam"):
        ct.open("g.bed")


def test_a_pass_stays_inside_the_budget_and_reads_the_file_once():
    expected = write("g.bed", 2001, 8000)
    with Usage().measuring() as usage:
        sums = ct.compute(np.nansum(ct.open("g.bed"), 0))
    assert_allclose(sums, np.nansum(expected, 0))
    assert usage.peak < usage.budget
    assert 0.99 < usage.bytes_read / os.path.getsize("g.bed") < 1.1
