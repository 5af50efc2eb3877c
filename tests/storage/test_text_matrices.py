"""Text matrices as libraries, people and spreadsheets save them."""

import gzip
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from budgeted import Usage
from numpy.testing import assert_array_equal

import contractile as ct
from contractile.cli import main
from contractile.storage.formats.text import matrices

NAN = np.nan
M = [[1.5, -2, 3000], [4.25, 5, 0.125]]
ROWS = "1.5,-2,3000\n4.25,5,0.125\n"
NAMED = "g 1,1.5,-2,3000\n7SK,4.25,5,0.125\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, name="a.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return ct.compute(ct.open(name))


def assert_matrix(found, expected):
    assert_array_equal(found, np.array(expected, float), strict=True)


SAME = {
    "plain": ROWS,
    "no last line end": ROWS.strip(),
    "Windows": "\ufeff" + ROWS.replace("\n", "\r\n") + "\x1a",
    "old Mac": ROWS.replace("\n", "\r"),
    "UTF-16": ("ä\tb\tc\n" + ROWS.replace(",", "\t")).encode("utf-16"),
    "Latin-1": ("é,ü,ß\n" + ROWS).encode("latin-1"),
    "gzipped": gzip.compress(ROWS.encode()),
    "pipes": ROWS.replace(",", "|"),
    "padded": ROWS.replace(",", " , "),
    "aligned": "A title here of 2024\n   1.5   -2  3000 \n  4.25    5 0.125\n",
    "decimal commas": "sep=;\na;b;c\n1,5;-2;3000\n4,25;5;0,125\n",
    "decimal commas and tabs": "1,5\t-2\t3000\n4,25\t5\t0,125\n",
    "quoted": '"1,5","-2","3000"\n"4,25","5","0,125"\n',
    "spellings": "+1.5,\u22122,3E+03\n4.25D0,5.,.125\n",
    "titles": "Results of 2024\nSite A, north\n\na,b,c\n" + ROWS,
    "padded title": "Results,,\n,,\na,b,c\n" + ROWS + ",,\n\n",
    "title alone": "Results\n" + ROWS,
    "comment": "# 1,2,3\n" + ROWS,
    "header of two lines": '"a\nmetres",b,c\n' + ROWS,
    "header of dates": "2020-01-01,2020-01-02,2020-01-03\n" + ROWS,
    "empty rows": "\n" + ROWS.replace("\n", "\n\n,,\n"),
    "margins": ",a,b,c,\n,1.5,-2,3000,\n,4.25,5,0.125,\n",
    "trailing separators": ROWS.replace("\n", ",\n"),
    "row names": NAMED,
    "row names and header": "Title,,,\ngene,a,b,c\n" + NAMED,
    "R's header": "a,b,c\n" + NAMED,
    "R's row numbers": '"","a","b","c"\n"1",1.5,-2,3000\n"2",4.25,5,0.125\n',
    "numbers over names": ",10,5,7\n" + NAMED,
}


@pytest.mark.parametrize("case", SAME)
def test_another_form_gives_the_same_matrix(case):
    assert_matrix(read(SAME[case]), M)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NA,nan,#N/A\n1,,inf\n", [[NAN] * 3, [1, NAN, np.inf]]),
        ("g,a,b\nx,,\ny,NA,NA\nz,1,2\n", [[NAN, NAN], [NAN, NAN], [1, 2]]),
        (",2.5\n1,3\n", [[NAN, 2.5], [1, 3]]),
        ('v\n1\n""\n3\n', [[1], [NAN], [3]]),
        ("a,b\n1,\n2,\n", [[1, NAN], [2, NAN]]),
        ("id,a\n1,5\n2,6\n", [[1, 5], [2, 6]]),
        ("0,1,2\n3,4,5\n", [[0, 1, 2], [3, 4, 5]]),
        (",0\n0,7\n1,5\n", [[7], [5]]),
        ("1 2 3", [[1, 2, 3]]),
        ("True,false\n1,2\n", [[1, 0], [1, 2]]),
        ("1,2\n" * 3000 + "1.5,1e300\n", [[1, 2]] * 3000 + [[1.5, 1e300]]),
    ],
    ids=lambda x: x[:16] if isinstance(x, str) else "",
)
def test_what_may_be_data_is_kept(text, expected):
    assert_matrix(read(text), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2,3\n4,5\n6,7,8\n", "line 2: the rows are ragged"),
        ("1,2\n" + "4,5,6\n" * 9, "line 2: the rows are ragged"),
        ("1,2\n" * 3000 + "1,2,3\n", "line 3001: the rows are ragged"),
        ("1,x,3\n" + ROWS, "line 1: column 2 has 'x'"),
        ("1.5x,2,3\n" + ROWS, "line 1: column 1 has '1.5x'"),
        ("oops,2,3\n" + ROWS, "line 2: the first column has names, but also numbers"),
        ("5%,1\n6%,2\n", "column 1 has '5%'"),
        ("1_000,1\n2_000,2\n", "column 1 has '1_000'"),
        ("1,1_000\n", "column 2 has '1_000'"),
        ('"1,234.5",1\n"2,345.5",2\n', "column 1 has '1,234.5'"),
        ("1 234\t5 678\n2 345\t6 789\n", "column 1 has '1 234'"),
        ("1,234\t5\n2,345\t6\n", "'1,234' may have decimals, or a separator"),
        ("1.234;5\n2.345;6\n", "'1.234' may have decimals, or a separator"),
        ("1,5;2.000\n2,5;6\n", "has a comma, but '2.000'"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "the header has 2 cells, but line 2 has 4"),
        ("value\n1,5\n2,25\n", "the header has 1 cells"),
        (",a\n7,1\n3,2\n", "the first column has numbers but no name"),
        ("a b\n1 5 6\n2 7 8\n", "the first column has numbers but no name"),
        ("0,1,2\n5,3,4\n1,1,1\n", "line 1: 0, 1, 2 may be data or a header"),
        ("0,1\n5,3\n1,1\n", "line 1: 0, 1 may be data or a header"),
        ("land,1990,2000,2010\nx,1.5,2.5,3.5\n", "may be data or a header"),
        ("x,,\ny,1,2\n", "'x' may be a title, or the name of a row"),
        ('g,a\n"x,1\ny,2\nz",3\n', "line 2: a quote stays open"),
        ("a,b\n1,2\na,b\n3,4\n", "line 3: column 1 has 'a'"),
        (f"1,{2**53 + 1}\n", "cannot hold the integer"),
        ("a,b\nn.d.,ERR\n1,2\n", "line 2: n.d., ERR may be a header, or a row"),
        ("n.d.,n.d.\n1,2\n", "may be a header, or a row"),
        ("New York 5\nBoston 7\nAustin 8\n", "line 1: it may be a title, or a row"),
        ("g,a\nx,1\ny,2\nTotal,3\n", "line 4: the last row, 'Total', may be a summary"),
        ('"1,5"\n"2,25"\n', "may be one number, or two"),
        ("1,2\n3,(4)\n", "line 2: column 2 has '.4.'"),
        ("#DIV/0!,2\n3,4\n", "line 1: column 1 has '#DIV/0!'"),
        (" a\n0 894\n1 292\n", "the first column has numbers but no name"),
        ("a,b\n", "holds no rows of numbers"),
        ("", "holds no rows of numbers"),
        ("\0\1\2\3\0\0\7" * 9, "is not text"),
    ],
    ids=lambda x: repr(x[:16]),
)
def test_a_bad_or_ambiguous_file_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=rf"a\.csv.*{cause}"):
        read(text)


@pytest.mark.parametrize("seed", range(24))
def test_what_numpy_and_pandas_write_is_read_back(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(0, 100, rng.integers(2, 9, 2)).astype(rng.choice(["i4", "f8"]))
    name = str(rng.choice(["a.csv", "a.tsv", "a.txt", "a.csv.gz"]))
    separator = str(rng.choice(list(",;\t ")))
    if seed % 3 == 0:
        np.savetxt(name, values, delimiter=separator, header="made in 2024")
    else:
        frame = pd.DataFrame(values)
        if seed % 3 == 1:
            frame = frame.add_prefix("c").add_prefix("row", axis=0)
        frame.to_csv(name, sep=separator.replace(" ", "|"))
    assert_matrix(ct.compute(ct.open(name)), values)


def test_the_plan_and_info_say_what_was_skipped(capsys):
    read("Title\n\ngene,a,b,c\n" + NAMED)
    said = "a title on line 1, a header on line 3, 1 empty row, a first column of row"
    assert said in " ".join(str(ct.explain(ct.open("a.csv").sum())).split())
    assert main(["info", "a.csv"]) == 0
    assert said in capsys.readouterr().out


def test_files_are_joined_if_their_columns_have_the_same_names():
    for name, header in (("1", "a,b,c"), ("2", "a,b,c"), ("x", "a,c,b")):
        read(f"{header}\n{ROWS}", f"{name}.csv")
    assert_matrix(ct.compute(ct.open("[12].csv")), M + M)
    with pytest.raises(ValueError, match="its column 2 is 'c', not 'b'"):
        ct.open("*.csv")


def test_a_file_is_parsed_once_and_is_never_held():
    Path("a.csv").write_text(("3," * 299 + "2\n") * 1500)
    read(ROWS, "imports.csv")
    with mock.patch.object(matrices, "parse", wraps=matrices.parse) as parse:
        with Usage().measuring() as usage:
            x = ct.open("a.csv")
        assert ct.compute(x.sum()) == 899 * 1500
        assert_matrix(ct.compute(x[700:702, -2:]), [[3, 2]] * 2)
    assert parse.call_count == 1
    assert usage.peak < x.nbytes / 2
