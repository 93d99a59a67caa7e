import functools
import itertools
import runpy

import pytest

from aloader._util.functions import source_of

_NUMBERS = itertools.count()


@pytest.fixture(params=["file", "no file"])
def described(request, tmp_path):
    def describe(text):
        if request.param == "no file":
            exec(text, names := {"__name__": "script"})
            return source_of(names["f"])
        (path := tmp_path / f"{next(_NUMBERS)}.py").write_text(text)
        return source_of(runpy.run_path(str(path))["f"])

    return describe


@pytest.mark.parametrize(
    "text",
    [
        "def f(x): return x + @",
        "f = lambda x: x + @",
        "g, f = lambda x: x, lambda x: [y + @ for y in x]",
        "f = lambda x: @",
        "f = (lambda n: lambda x: x + n)(@)",
        "N = @\ndef f(x): return [y[:N] for y in x]",
        "N = ('@', b'')\ndef f(x): return x in N",
        "N = @\ndef f(x, n=N): return x[:n]",
        "def g(x): return x + @\ndef f(x): return g(x) if x else f(1)",
        "import argparse\nargs = argparse.Namespace(n=@)\ndef f(x): return x[: args.n]",
        "import functools\nf = functools.partial(max, @)",
        "import functools\n@functools.cache\ndef f(x): return x + @".replace("@f", "\0f"),
        "import operator\nf = operator.itemgetter(@)",
        "class F:\n def __init__(s): s.n = @\n def __call__(s, x): return x + s.n\nf = F()",
        "class F:\n def g(s): return @\n def h(s, x): return x + s.g()\nf = F().h",
    ],
)
def test_what_changes_the_results_changes_the_text(described, text):
    one, again, two = (described(text.replace("@", n).replace("\0", "@")) for n in "112")
    assert one == again != two


@pytest.mark.parametrize(
    "text",
    [
        "def f(x):\n    # Note @.\n    return x",
        "f, workers = lambda x: x + 1, @",
        "g, f, h = lambda x: @, lambda x: x + 1, lambda x: @",
        "import argparse\nargs = argparse.Namespace(n=1, lr=@)\ndef f(x): return x[: args.n]",
        "calls = @\ndef f(x):\n global calls\n calls += 1",
        "rank = @\ndef f(x): return x.rank",
    ],
)
def test_what_lies_around_a_function_does_not(described, text):
    assert described(text.replace("@", "1")) == described(text.replace("@", "2"))


def test_text_that_a_function_reads_is_not_given_away(described):
    assert "hunter2" not in described("TOKEN = 'hunter2'\ndef f(x): return x + TOKEN")


def test_the_text_is_plain_source():
    def clip(text, most=3):
        """Left out."""
        return (text[:most])  # fmt: skip

    assert source_of(functools.partial(clip, most=4)) == (
        "def clip(text, most=3):\n    return text[:most]\nmost = 3\nargument most = 4"
    )
