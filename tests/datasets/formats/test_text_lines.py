import gzip
import io
import itertools

import pytest
from hypothesis import given, strategies as st

import aloader
from aloader.datasets.formats.text import lines as text_lines
from aloader.datasets.formats.text.lines import TextReader, check_encoding, decode_text
from aloader.errors import DataError
from tests.datasets.formats.tables import chunks_of, saved

# U+0A0D and U+0D0A are made of the bytes of line ends, and only Python splits at the next three.
texts = st.text(st.sampled_from("a \r\né\u0a0d\u0d0a\u2028\x85\x0c😀"), max_size=30)


def read(data, encoding=None):
    """The lines, each checked against the bytes that it is said to come from."""
    text = TextReader(io.BytesIO(data), "a.txt", check_encoding(encoding))
    chunks, lines = list(text.chunks()), []
    for chunk in chunks:
        assert chunk.first == len(lines) + 1
        spans = itertools.pairwise(chunk.bounds)
        assert [data[start:stop].decode(text.encoding) for start, stop in spans] == chunk.texts()
        lines += chunk.texts()
    assert text.size == len(data)
    assert decode_text(data, check_encoding(encoding)) == "".join(lines)
    return lines


@given(
    texts,
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
    st.sampled_from(["", "\ufeff"]),
    st.integers(1, 20),
)
def test_lines_are_those_of_a_text_file_wherever_reads_end(text, encoding, mark, size):
    text = "ab" + text
    with chunks_of(size):
        named = encoding[:6].rstrip("-") if mark else encoding  # The mark gives the byte order.
        found = read((mark + text).encode(encoding), None if encoding == "utf-8" else named)
    assert found == io.StringIO(text, newline="").readlines()


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    ("data", "line", "encoding"),
    [
        ("city\nPlzeň\n".encode("cp1250"), 2, "cp1250"),
        ("plain\r\nplain\r“Zoë” €5\n".encode("cp1252"), 3, "cp1252"),
        ("name\n東京都\n".encode("euc-jp"), 2, "euc-jp"),
        ("a\nb".encode("utf-16"), 1, "utf-16"),
        ("a\nb".encode("utf-16-be"), 1, "utf-16-be"),
        ("\na\nb".encode("utf-16-le"), 2, "utf-16"),
        (b"cafe\ncaf\xc3\n", 2, None),
        (b"\xef\xbb\xbfcafe\ncaf\xe9\n", 2, None),
    ],
)
def test_what_is_not_utf8_is_refused_until_its_encoding_is_named(data, line, encoding, size):
    message = rf"line {line}: .* offset .*encoding="
    with chunks_of(size), pytest.raises(DataError, match=f"'a.txt', {message}"):
        read(data)
    with pytest.raises(ValueError, match=message):
        decode_text(data, None)
    if encoding:
        assert "".join(read(data, encoding)) == data.decode(encoding)


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (b"a\nca\x81e\n", "cp1252"),
        ("a\nb".encode("utf-16")[:-1], "utf-16"),
        ("a\n\ud800b".encode("utf-16", "surrogatepass"), "utf-16"),
    ],
)
def test_damage_is_refused_in_any_encoding(data, encoding):
    with pytest.raises(DataError, match="line 2: the bytes"):
        read(data, encoding)


def test_utf8_with_its_mark_is_never_read_as_a_code_page():
    assert read("Plzeň".encode("utf-8-sig"), "cp1250") == ["Plzeň"]


def test_zero_bytes_are_text_after_the_first_line_or_if_utf8_is_named():
    assert read(b"a\nb\0") == ["a\n", "b\0"]
    assert read(b"a\0", "utf-8") == ["a\0"]


@pytest.mark.parametrize("encoding", ["cp932", "gbk", "utf-16-be", "utf-16", "UTF8", "utf-8-sig"])
def test_a_given_encoding_is_used(encoding):
    assert read("表\n京".encode(encoding), encoding) == ["表\n", "京"]


@pytest.mark.parametrize("encoding", ["nonsense", "hex", "cp037", "utf-7", 8])
def test_an_encoding_that_cant_work_is_refused(encoding):
    with pytest.raises((ValueError, TypeError), match="encoding"):
        check_encoding(encoding)


def test_an_endless_line_is_refused_without_being_read(monkeypatch):
    monkeypatch.setattr(text_lines, "MAX_ROW_BYTES", 100)
    assert len(read(b"a\n" + b"x" * 99 + b"\n")) == 2
    stream = io.BytesIO(b"a\n" + b"x" * 10**6)
    with chunks_of(16), pytest.raises(DataError, match="line 2: the row is over 100 bytes"):
        list(TextReader(stream, "a.txt", None).chunks())
    assert stream.tell() < 3000


def test_plain_text_gives_its_lines_as_they_are(tmp_path):
    text = 'one\r\n\n  two, "2"\t\n \t\n\ufeffthree\u2028é\rlast'
    (tmp_path / "a.txt").write_bytes(text.encode("utf-8-sig"))
    (tmp_path / "b.TXT.gz").write_bytes(gzip.compress(b"packed\n"))
    expected = ["one", '  two, "2"\t', "three\u2028é", "last", "packed"]
    dataset = aloader.TextLines(tmp_path)
    assert list(dataset) == [{"text": line} for line in expected]
    assert dataset.column("text").tolist() == expected
    assert dataset.lengths("text").tolist() == [*map(len, expected)]
    with aloader.Loader(dataset, 5, workers=0) as loader:
        assert list(loader) == [{"text": expected}]
    kept = aloader.TextLines(tmp_path / "a.txt", keep_blank=True).column("text").tolist()
    assert kept == ["one", "", expected[1], " \t", *expected[2:4]]


@pytest.mark.parametrize("encoding", ["cp1250", "utf-16"])
def test_plain_text_in_another_encoding(tmp_path, encoding):
    path = saved(tmp_path, "Plzeň\r\n\r\nŁódź\r\n".encode(encoding), ".txt")
    dataset = aloader.TextLines(path, encoding=encoding)
    assert [row["text"] for row in dataset] == [*dataset.column("text")] == ["Plzeň", "Łódź"]
