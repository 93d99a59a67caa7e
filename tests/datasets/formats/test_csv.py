import csv
import gzip
import io
import json
import math
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import aloader
from aloader.datasets.formats.csv.dataset import Csv
from aloader.datasets.formats.text import lines
from aloader.errors import DataError
from tests.datasets.formats.tables import chunks_of, exactly, saved
from tests.storage.support import zstd

NAN = math.nan
CLEAN = "id,name,price\n1,Zoë,1.05\n2,Ann Lee,1234.25\n3,Émile,-3.0\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
ROWS = [
    {"id": 1, "name": "Zoë", "price": 1.05},
    {"id": 2, "name": "Ann Lee", "price": 1234.25},
    {"id": 3, "name": "Émile", "price": -3.0},
]
with_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
cells = st.text(st.sampled_from('a1.,;|\t"\r\n #é\u2028😀'), max_size=6)


def written(rows, **dialect):
    out = io.StringIO(newline="")
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def column(tmp_path, values, delimiter=",", **options):
    text = written([("key", "x"), *(("k", value) for value in values)], delimiter=delimiter)
    return exactly(row["x"] for row in Csv(saved(tmp_path, text), **options))


@with_files
@given(
    rows=st.integers(1, 4).flatmap(
        lambda n: st.lists(st.lists(cells, min_size=n, max_size=n), min_size=1, max_size=6)
    ),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    size=st.integers(1, 30),
)
def test_rows_are_those_that_csv_wrote(tmp_path, rows, delimiter, quoting, encoding, size):
    names = list("abcd"[: len(rows[0])])
    rows = [row if "".join(row).strip() else ["x", *row[1:]] for row in rows]
    text = written([names, *rows], delimiter=delimiter, quoting=quoting)
    path = saved(tmp_path, text.encode(encoding))
    # One column has no delimiter to be seen, and may look like a table below a title.
    given_ = {"delimiter": delimiter} if len(names) == 1 else {}
    with chunks_of(size):
        dataset = Csv(path, dtypes=str, quoted=True, encoding=encoding, **given_)
    assert list(dataset) == list(csv.DictReader(io.StringIO(text, ""), delimiter=delimiter))


@with_files
@given(
    rows=st.lists(
        st.tuples(st.integers(-(2**63), 2**63 - 1), st.floats(), st.booleans(), cells), max_size=6
    ),
    european=st.booleans(),
    size=st.integers(1, 200),
)
def test_values_come_back_with_their_types(tmp_path, rows, european, size):
    rows = [(i, f, b, f"t{text}") for i, f, b, text in [*rows, (0, 0.05, True, "")]]
    spelled = [(i, str(f).replace(".", ",") if european else f, b, t) for i, f, b, t in rows]
    path = saved(tmp_path, written(["ifbt", *spelled], delimiter=";" if european else ","))
    with chunks_of(size):
        assert exactly(Csv(path)) == exactly(dict(zip("ifbt", row, strict=True)) for row in rows)


@settings(with_files, max_examples=300)
@given(values=st.lists(st.text("019.e+- _n", max_size=5), min_size=1, max_size=3))
@pytest.mark.filterwarnings("ignore:.*so it is text")
def test_a_guessed_number_is_pythons_and_other_text_is_untouched(tmp_path, values):
    try:
        found = column(tmp_path, values)
    except DataError as error:
        assert "most of it is numbers" in str(error)
        return
    if found != exactly(values):
        kind = int if found[0].lstrip("-").isdigit() else float
        assert found == exactly(kind(value) if value.strip() else NAN for value in values)
        assert not any(re.match(r" *[-+]?0[0-9]|.*_", value) for value in values)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(data, id=name)
        for name, data in {
            "utf-8 mark": CLEAN.encode("utf-8-sig"),
            "tabs": CLEAN.replace(",", "\t"),
            "tabs and decimal commas": SEMICOLONS.replace(";", "\t"),
            "delimiters at the ends of a title too": "Prices,,,\n" + CLEAN.replace("\n", ",\n"),
            "crlf": CLEAN.replace("\n", "\r\n"),
            "cr": CLEAN.replace("\n", "\r"),
            "cr cr lf": CLEAN.replace("\n", "\r\r\n"),
            "no last line end": CLEAN.rstrip(),
            "blank rows": "\n\n" + CLEAN.replace("\n2", "\n\n  \n,,\n2") + ",,\n\n",
            "bars": CLEAN.replace(",", "|"),
            "decimal commas": SEMICOLONS,
            "thousands points": SEMICOLONS.replace("1234", "1.234"),
            "thousands spaces": SEMICOLONS.replace("1234", "1\xa0234"),
            "thousands commas": CLEAN.replace("1234.25", '"1,234.25"'),
            "semicolons with points": CLEAN.replace(",", ";"),
            "title": "Prices\n" + CLEAN,
            "padded title": "Prices,,\n,,\n" + CLEAN,
            "title with a comma": "Prices, 2024\n\n" + CLEAN,
            "title with quotes": '"Best" prices\n' + CLEAN,
            "title and semicolons": "Prices, 2024\n" + SEMICOLONS,
            "plain title and semicolons": "Prices\n" + SEMICOLONS,
            "details": "Exported:,today,\nBy:,me,\n,,\n" + CLEAN,
            "comments": "# Exported: today, noon\n# By: me\n" + CLEAN,
            "excel's hint": "sep=;\n" + SEMICOLONS,
            "spaces after delimiters": CLEAN.replace(",", ", ").replace("Zoë", '"Zoë"'),
            "padded names and numbers": CLEAN.replace("id,", "id ,").replace("1.05", " 1.05 "),
            "delimiters at the ends": CLEAN.replace("\n", ",,\n"),
        }.items()
    ],
)
@pytest.mark.parametrize("size", [5, 1000])
def test_files_as_people_save_them_give_the_same_rows(tmp_path, data, size):
    with chunks_of(size):
        assert exactly(Csv(saved(tmp_path, data))) == exactly(ROWS)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1", "-2", "+1", "0"], [1, -2, 1, 0]),
        (["1", "2.5", "1e3", ".5", "-inf", "NaN"], [1.0, 2.5, 1000.0, 0.5, -math.inf, NAN]),
        (["1", "", "3"], [1.0, NAN, 3.0]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["\u22122.5", "1"], [-2.5, 1.0]),
        (["\u22129007199254740993", "1"], [-(2**53) - 1, 1]),
        (["TRUE", "false", "True"], [True, False, True]),
        (["9223372036854775807", "1"], [2**63 - 1, 1]),
        (["null", "NA", "007"], None),
        (["1.5", "NA", " null", "#N/A"], [1.5, NAN, NAN, NAN]),
        (["1", "None", "n/a"], [1.0, NAN, NAN]),
        (["NA", "NA"], None),
        (["9007199254740993", "NA"], None),
        (["007", "12", "13"], None),
        (["+4915112345678", "12"], None),
        (["9223372036854775808", "1"], None),
        (["9007199254740993", ""], None),
        (["true", ""], None),
        (["nan", "Inf"], None),
        (["", ""], None),
        (["1_000", "١٢"], None),
        (["1\n2", "3"], None),
        (["2024-01-31", "31.01.2024"], None),
    ],
)
def test_a_column_is_numbers_only_if_that_loses_nothing(tmp_path, values, expected):
    assert column(tmp_path, values) == exactly(expected or values)


def test_the_last_cell_of_the_last_file_decides_the_type_too(tmp_path):
    many = "x,y\n" + "1,1\n" * 5000
    paths = [saved(tmp_path, many), saved(tmp_path, many + "0.5,late\n")]
    cause = f"{paths[1].name}', line 5002: column 'y' has 'late'"
    with chunks_of(999), pytest.raises(DataError, match=cause):
        Csv(paths)
    dataset = Csv(paths, dtypes={"y": str})
    assert exactly([dataset[0], dataset[-1]]) == exactly(
        [{"x": 1.0, "y": "1"}, {"x": 0.5, "y": "late"}]
    )


@pytest.mark.parametrize("stray", ["#DIV/0!", "Total", "(2.5)", "$2"])
def test_a_few_cells_never_turn_measurements_into_text(tmp_path, stray):
    for values in (["1", "2", stray], ["1.5", "2", "3", stray, stray]):
        with pytest.raises(DataError, match=rf"{re.escape(stray)}', but most of it is numbers"):
            column(tmp_path, values)


@pytest.mark.parametrize(
    "values",
    [
        ["113803", "A/5 21171", "373450", "PC 17599", "330877"],
        ["$1.50", "$1,200"],
        ["5%", "", "0"],
        ["\uff11\uff0e\uff15"],
    ],
)
def test_codes_and_numbers_with_units_stay_text_and_are_pointed_out(tmp_path, values):
    with pytest.warns(match="so it is text"):
        assert column(tmp_path, values) == exactly(values)


def test_options_settle_a_stray_cell_among_numbers(tmp_path):
    values = ["1", "?", "3"]
    with pytest.raises(DataError, match=r"line 3: column 'x' has '\?'.*missing=\['\?'\]"):
        column(tmp_path, values)
    assert column(tmp_path, values, missing=["?"]) == exactly([1.0, NAN, 3.0])
    assert column(tmp_path, ["NA", "DE"], missing=["NA"]) == exactly(["NA", "DE"])
    assert column(tmp_path, ["-999", "2"], missing=["-999"]) == exactly([NAN, 2.0])
    assert column(tmp_path, values, dtypes={"x": str}) == exactly(values)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.filterwarnings("ignore:.*so it is text")
@pytest.mark.parametrize(
    ("x", "y", "options", "expected"),
    [
        (["3,100", "7.5"], "ab", {}, None),
        (["3,100", "7"], ["7.5", "1"], {}, None),
        (["6,22", "4"], "ab", {}, None),
        (["-3,5", "4,0"], "ab", {}, None),
        (["1,000", "4"], "ab", {}, None),
        (["6,22", "4"], ["7.5", "1"], {}, ["6,22", "4"]),
        (["6,22", "7.5"], "ab", {}, ["6,22", "7.5"]),
        (["6,22", "1,2,3"], "ab", {}, ["6,22", "1,2,3"]),
        (["3 100", "4"], "ab", {}, ["3 100", "4"]),
        (["3,100", "7.5"], "ab", {"dtypes": {"x": str}}, ["3,100", "7.5"]),
        (["3,100", "7.5"], "ab", {"decimal": "."}, [3100.0, 7.5]),
        (["3,100", "1,234.5"], "ab", {}, [3100.0, 1234.5]),
        (["3,100", "1,000"], ["7.5", "1"], {}, [3100, 1000]),
        (["6,22", "4"], "ab", {"decimal": ","}, [6.22, 4.0]),
        (["6,22", "4"], "ab", {"dtypes": {"x": float}}, [6.22, 4.0]),
        (["6,22", "4,05"], "ab", {}, [6.22, 4.05]),
        (["6,22", "NA"], ["1.234,5", "1"], {}, [6.22, NAN]),
        (["1.5", "NA"], "ab", {}, [1.5, NAN]),
    ],
)
def test_numbers_follow_the_same_rules_under_every_delimiter(
    tmp_path, delimiter, x, y, options, expected
):
    path = saved(tmp_path, written(["xy", *zip(x, y, strict=True)], delimiter=delimiter))
    if expected is None:
        with pytest.raises(DataError, match=f"line 2: column 'x' has '{x[0]}'.*decimal=.*dtypes="):
            Csv(path)
    else:
        assert exactly(row["x"] for row in Csv(path, **options)) == exactly(expected)


def test_lists_in_one_file_are_text_if_they_are_in_another(tmp_path):
    paths = [saved(tmp_path, f"k\tx\na\t{cell}\n", ".tsv") for cell in ("6,22", "1,2,3")]
    assert Csv(paths).column("x").tolist() == ["6,22", "1,2,3"]


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("text,\nhello,a\nfoo,b\n", {"text": "hello", "": "a"}),
        ("text,\r\r\nhello,a\r\r\nfoo,b\r\r\n", {"text": "hello", "": "a"}),
        ("text,\nhello,NA\nfoo,1\n", {"text": "hello", "": NAN}),
        ("a,b,\nx,y,z\nu,v,w\n", {"a": "x", "b": "y", "": "z"}),
        ('"name"\n"1","Ann"\n"2","Bo"\n', {"": 1, "name": "Ann"}),
        ('"x"\n"r1";NA\n"r2";2.5\n', {"": "r1", "x": NAN}),
        ('"a","b"\n"r1",1,2\n"r2",3,4\n', {"": "r1", "a": 1, "b": 2}),
        ("a\tb\nr1\tx\t2\nr2\ty\t4\n", {"": "r1", "a": "x", "b": 2}),
    ],
)
def test_the_first_line_is_the_header_though_it_lacks_a_name(tmp_path, text, first):
    dataset = Csv(saved(tmp_path, text))
    assert (len(dataset), repr(dataset[0])) == (2, repr(first))


def test_dtypes_override_the_guess_and_are_checked_on_opening(tmp_path):
    assert column(tmp_path, ["007", "8"], dtypes={"x": int}) == exactly([7, 8])
    assert column(tmp_path, ["007", "8"], dtypes={"x": float}) == exactly([7.0, 8.0])
    for value, kind in [("1.5", int), ("", int), ("NA", int), ("x", float), ("1", bool)]:
        with pytest.raises(DataError, match=f"line 2: column 'x' has '{value}', but dtypes"):
            column(tmp_path, [value], dtypes={"x": kind})
    with pytest.raises(ValueError, match=r"dtypes has 'xx'.*Did you mean 'x'"):
        column(tmp_path, ["1"], dtypes={"xx": int})


@pytest.mark.parametrize(
    ("text", "message", "options", "first"),
    [
        ("a;b\nx;1.234\n", "line 2: column 'b' has '1.234'", {"decimal": ","}, ["x", 1234]),
        ("a;b\nx;1,234\n", "line 2: column 'b' has '1,234'", {"decimal": ","}, ["x", 1.234]),
        ('a,b\nx,"1,234"\n', "line 2: column 'b' has '1,234'", {"decimal": "."}, ["x", 1234]),
        ("a;b\n1,05;1.2\n", "'1,05', but", {"dtypes": {"b": str}}, [1.05, "1.2"]),
        ("name\nr1,Ann\nr2,Bo\n", "line 2: 'r1,Ann' could be a h", {"header": 1}, ["r1", "Ann"]),
        ("a,b\nr1,1,5\nr2,2,5\n", "a name of its own", {"header": 1}, ["r1", 1, 5]),
        ("T,\na,b\nx,1\n", "line 2: 'a,b' could be a header", {"header": 2}, ["x", 1]),
        ("T,\na,b\nx,y\nz,y\n", "line 2: 'a,b' could be", {"header": 2}, ["x", "y"]),
        ("T,,\na,b,c\nx,y,z\n", "line 2: 'a,b,c' could be", {"header": 2}, ["x", "y", "z"]),
        ("a;b,c\nx;y,z\n", "as well at ',' as at ';'", {"delimiter": ";"}, ["x", "y,z"]),
        ("x,1\ny,2\n", "line 1: '1' could be", {"header": ["a", "b"]}, ["x", 1]),
        ("a,2019\ny,2\n", "line 1: '2019' could be", {"header": 1}, ["y", 2]),
        ("a\nx;y\nz;w\n", "line 2: 'x;y' could be a header", {"header": 1}, ["x;y"]),
        ("T\nx;y\nz;w\n", "line 2: 'x;y' could be a header", {"header": 2}, ["z", "w"]),
        ("A,,B\na,b,c\nx,y,z\n", "no name for column 2", {"header": 2}, ["x", "y", "z"]),
        ("a,a,b\nx,y,z\n", "line 1: the header has 'a' twice", {"columns": ["b"]}, ["z"]),
        ('a\tb\nx\t"so\ny\t5"\n', "line 2: .* stray quotes", {"quoted": False}, ["x", '"so']),
        ('a\tb\nx\t"so\ny\t5"\n', "stray quotes", {"quoted": True}, ["x", "so\ny\t5"]),
        ('a\tb\nx\t"Hi" I said\n', "closing quote", {"quoted": False}, ["x", '"Hi" I said']),
    ],
)
def test_what_is_ambiguous_is_an_error_that_names_its_fix(tmp_path, text, message, options, first):
    path = saved(tmp_path, text)
    with pytest.raises(DataError, match=message) as caught:
        Csv(path)
    assert path.name in str(caught.value)
    assert f"{next(iter(options))}=" in str(caught.value)
    assert exactly(Csv(path, **options)[0].values()) == exactly(first)


@pytest.mark.parametrize("size", [3, 1000])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,b\nx,"two\nlines"\nx,y,z\n', "line 4: 'x,y,z' has 3 cells"),
        ("a,b\nx,y,z\nx,y,z\nx,y,z\n", "line 2: 'x,y,z' has 3 cells"),
        ("a;b\n1;1,5\n2\n3;2,5\n", "line 3: '2' has 1 cell "),
        ("Title\n\n" + CLEAN + "4,Bo", "line 7: '4,Bo' has 2 cells"),
        ("text\none\ntwo\nthree, four\n", "line 4: 'three, four' has 2 cells"),
        ('a,b\nx,y\nx,"open\nx,y\n', "line 3: a quote is never closed"),
        (CLEAN.encode() + b"4,\xff,1\n", "line 5: the bytes ff at offset"),
        ("a,b\n", "no samples"),
        ("", "no samples"),
    ],
)
def test_a_damaged_file_is_refused_with_its_name_and_line(tmp_path, text, message, size):
    path = saved(tmp_path, text)
    with chunks_of(size), pytest.raises(DataError, match=message) as caught:
        Csv(path)
    assert path.name in str(caught.value)


@pytest.mark.parametrize("size", [8, 10_000])
def test_a_row_of_many_lines_is_held_to_the_limit(tmp_path, monkeypatch, size):
    monkeypatch.setattr(lines, "MAX_ROW_BYTES", 100)
    with chunks_of(size), pytest.raises(DataError, match="line 2: the row is over 100 bytes"):
        Csv(saved(tmp_path, 'a,b\nx,"' + "line\n" * 50 + '"\n'))


def test_a_long_cell_is_read_and_the_csv_modules_limit_is_left_alone(tmp_path):
    assert column(tmp_path, ["a," * 100_000]) == exactly(["a," * 100_000])
    assert csv.field_size_limit() == 131_072


def test_commas_in_quoted_lines_dont_outvote_the_delimiter(tmp_path):
    values = ["a,b\nc,d\ne,f\ng,h"] * 60
    assert column(tmp_path, values, ";") == exactly(values)


def test_one_column_keeps_its_other_marks_and_its_quoted_empty_cells(tmp_path):
    values = ["plain", "a;b", "", "c, d", "e|f", "g;h", "end"]
    path = saved(tmp_path, written([["text"], *([value] for value in values)]))
    assert [row["text"] for row in Csv(path)] == values


@pytest.mark.parametrize("size", [4, 1000])
def test_one_column_keeps_quoted_spaces_and_skips_blank_lines(tmp_path, size):
    with chunks_of(size):
        dataset = Csv(saved(tmp_path, 'text\na\n"\n"\n \n\n"\n \n"\r\n\t\r\nb\n" "'))
    assert [row["text"] for row in dataset] == ["a", "\n", "\n \n", "b", " "]


def test_files_saved_in_different_ways_make_one_dataset(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    (tmp_path / "b.CSV").write_bytes(SEMICOLONS.encode())
    backwards = "".join("\t".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines())
    (tmp_path / "c.tsv.zst").write_bytes(zstd.compress(backwards.encode()))
    (tmp_path / "d.csv").write_text("id,name,price\n")
    assert exactly(Csv(tmp_path)) == exactly(ROWS * 3)


def test_files_with_other_columns_are_both_named(tmp_path):
    paths = [saved(tmp_path, CLEAN), saved(tmp_path, "name,id\nBo,4\n")]
    with pytest.raises(DataError, match=f"{paths[0].name}' has .* 'price', but .*{paths[1].name}"):
        Csv(paths)
    assert exactly([Csv(paths, columns=["id", "name"])[-1]]) == exactly([{"id": 4, "name": "Bo"}])
    with pytest.raises(ValueError, match="The columns are 'id', 'name', 'price'"):
        Csv(paths, columns=["cost"])


def test_a_file_from_pandas_is_read_with_its_unnamed_index(tmp_path):
    pd.DataFrame({"x": [0.1, None], "ok": [True, False]}).to_csv(tmp_path / "a.csv")
    expected = [{"": 0, "x": 0.1, "ok": True}, {"": 1, "x": NAN, "ok": False}]
    assert exactly(Csv(tmp_path)) == exactly(expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("header", value) for value in (0, False, "id", [])),
        *(("delimiter", value) for value in ("", "::", '"', 9)),
        *(("dtypes", value) for value in ("int", {"id": list}, [int])),
        *(("missing", value) for value in ("NA", [0], 0)),
        ("decimal", ";"),
        ("quoted", "no"),
    ],
)
def test_a_bad_option_is_named(tmp_path, name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        Csv(saved(tmp_path, CLEAN), **{name: value})


def test_the_stored_index_keeps_its_meaning(tmp_path):
    index = Csv(saved(tmp_path, "T   \n\nx;y\n1,5;007\n\n2,5;007"), decimal=",")._index
    assert index.of(0, "offsets").tolist() == [10, 19]
    assert index.of(0, "lengths").tolist() == [8, 7]
    assert json.dumps(index.summaries[0]) == (
        '[2, 26, {"encoding": "utf-8", "dialect": [";", true, false], "line": 3, '
        '"names": ["x", "y"], "kinds": ['
        '{".": {"text": [2, 4, "1,5"]}, ",": {"fraction": [2, 4, "1,5"]}}, '
        '{".": {"code": [2, 4, "007"]}, ",": {"code": [2, 4, "007"]}}], "lists": [true, false]}]'
    )


def test_every_batch_has_the_same_dtypes_though_one_cell_is_empty(tmp_path):
    path = saved(tmp_path, "id,n\n" + "".join(f"{n},{n or ''}\n" for n in range(20)))
    with aloader.Loader(Csv(path), 4, workers=2) as loader:
        batches = list(loader)
    assert {(b["id"].dtype.name, b["n"].dtype.name) for b in batches} == {("int64", "float64")}
    np.testing.assert_equal(np.concatenate([b["n"] for b in batches]), [NAN, *range(1, 20)])
