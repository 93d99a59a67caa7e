import io
import itertools

import pytest
from hypothesis import given, strategies as st

from aloader.datasets.formats.text import lines as text_lines
from aloader.datasets.formats.text.lines import TextLines, check_encoding
from aloader.errors import DataError
from tests.datasets.formats.tables import chunks_of

# U+0A0D and U+0D0A are made of the bytes of line ends, and only Python splits at the next three.
texts = st.text(st.sampled_from("a \r\né\u0a0d\u0d0a\u2028\x85\x0c😀"), max_size=30)


def read(data, encoding=None):
    """The lines, each checked against the bytes that it is said to come from."""
    text = TextLines(io.BytesIO(data), "a.txt", check_encoding(encoding))
    chunks, lines = list(text), []
    for chunk in chunks:
        assert chunk.first == len(lines) + 1
        spans = itertools.pairwise(chunk.bounds)
        assert [data[start:stop].decode(text.encoding) for start, stop in spans] == chunk.lines
        lines += chunk.lines
    assert text.size == len(data)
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
        assert read((mark + text).encode(encoding)) == io.StringIO(text, newline="").readlines()


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_windows_1252_is_found_however_late_it_shows(size):
    with chunks_of(size):
        assert read("plain\nplain\n“Zoë” €5\n".encode("cp1252"))[2] == "“Zoë” €5\n"


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    "data",
    [
        b"caf\xc3\xa9\ncaf\xe9\n",
        b"\xef\xbb\xbfcafe\ncaf\xe9\n",
        b"cafe\nca\x81e\n",
        "name\nЛюди\n".encode("cp1251"),
        "name\n東京都\n".encode("euc-jp"),
        "a\nb".encode("utf-16")[:-1],
        "a\n\ud800b".encode("utf-16", "surrogatepass"),
    ],
)
def test_bytes_that_fit_no_guess_are_refused_with_their_line(data, size):
    with chunks_of(size), pytest.raises(DataError, match=r"'a.txt', line 2: .* offset .*encoding="):
        read(data)


@pytest.mark.parametrize("size", [1, 1000])
def test_utf8_after_windows_1252_is_refused(size):
    with chunks_of(size), pytest.raises(DataError, match="encoding="):
        read(b"caf\xe9\ncaf\xc3\xa9\n")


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
        list(TextLines(stream, "a.txt", None))
    assert stream.tell() < 300
