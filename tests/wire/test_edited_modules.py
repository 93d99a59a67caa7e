"""Workers run the program's code, whatever has become of its files since it imported them."""

import functools
import importlib
import os
import sys
import textwrap

import pytest

import aloader

MODULE = """
    import contextlib, dataclasses, enum, functools, threading

    def plain(): return "old"

    def listed(): return "old"

    @functools.cache
    def cached(word="old"): return word, "old"

    @contextlib.contextmanager
    def managed(): yield "old"

    def decorator(function):
        @functools.wraps(function)
        def wrapper(): return function(), "old"
        return wrapper

    @decorator
    def decorated(): return "old"

    def factory(word):
        def made(also=word): return word, also, "old"
        return made

    @functools.singledispatch
    def dispatched(value): return "old"

    @dispatched.register(int)
    def _(number): return "old"

    first, second, LIST = factory("first"), factory("second"), [listed, lambda: "old"]
    GUARDED = {"lock": threading.Lock(), "function": lambda: "old"}

    class Mode(enum.Enum):
        ONLY = 1
        def word(self): return "old"

    class Base:
        def inherited(self): return "old"

    @dataclasses.dataclass
    class Data(Base):
        mode: object = None

        def __len__(self): return 1

        def inherited(self): return super().inherited(), "old"

        @staticmethod
        def static(): return "old"

        @classmethod
        def of_class(cls): return "old"

        @property
        def both(self): return "old"

        @both.setter
        def both(self, value): self.kept = "old"

        @functools.cached_property
        def once(self): return "old"

        def __getitem__(self, index):
            self.both = None
            with managed() as word:
                return repr([
                    word, plain(), cached(), decorated(), first(), second(), dispatched(1),
                    dispatched(""), LIST[0](), LIST[1](), GUARDED["function"](), self.inherited(),
                    self.static(), self.of_class(), self.both, self.kept, self.once,
                    self.mode.word(), "old",
                ])
        # The end
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(source):
        (tmp_path / "own_edited.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # It is known by size and whole seconds.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    yield write
    del sys.modules["own_edited"]


def imported(write, source):
    write(source)
    return importlib.import_module("own_edited")


def in_a_worker(dataset, **options):
    with aloader.Loader(dataset, None, workers=1, **options) as loader:
        return list(loader)


@pytest.mark.parametrize(
    "edits",
    [
        {'"old"': '"new"'},
        {'"old"': '"new"', "    def plain": "\n\n    def plain"},
        {'cached(word="old")': "cached(size=1, *, word='new')"},
        {"    def plain(): return": "    def other(): return"},
        {'Base:\n        def inherited(self): return "old"': "Base: pass"},
    ],
    ids=["bodies", "lines", "arguments", "function gone", "method gone"],
)
def test_an_edit_after_the_import_doesnt_reach_workers(write, edits):
    module, source = imported(write, MODULE), MODULE
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new)
    write(source)
    assert in_a_worker(module.Data(module.Mode.ONLY)) == [module.Data(module.Mode.ONLY)[0]]


def test_workers_dont_use_a_special_method_that_an_edit_added(write):
    module = imported(write, MODULE)
    write(MODULE.replace("# The end", "def __getitems__(self, indices): return ['new']"))
    with aloader.Loader(module.Data(module.Mode.ONLY), 1, workers=1) as loader:
        assert list(loader) == [[module.Data(module.Mode.ONLY)[0]]]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("Data(Base)", "Data(dict)", "own_edited.Data has other bases"),
        ("super().inherited()", "1", "own_edited has been edited .*'s Data.inherited"),
        ("ONLY = 1", "ONLY, MORE = 1, 2", "own_edited.Mode has other members"),
    ],
)
def test_an_edit_that_cant_be_undone_is_refused(write, old, new, cause):
    module = imported(write, MODULE)
    write(MODULE.replace(old, new))
    with pytest.raises(aloader.LoaderError, match=cause):
        in_a_worker(module.Data(module.Mode.ONLY))


VARYING = """
    import enum, os
    class First:
        word = "first"
    class Second:
        word = "second"
    class Chosen(Second if "LATE" in os.environ else First): pass
    class Run(enum.Enum):
        ID, NOTHING, LIST = os.getpid(), float("nan"), []
    class Label(enum.IntEnum):
        CAT = os.getpid()
    if "LATE" in os.environ:
        def branch(late=[]): return "late"
    else:
        def branch(early=[]): return "early"
    def look(_): return Chosen.word, Run.ID.value, Run(Run.ID.value).name, branch()
    def label(_): return int(Label.CAT)
"""


def test_what_another_import_makes_otherwise_is_the_programs_or_refused(write, monkeypatch):
    module = imported(write, VARYING)
    monkeypatch.setenv("LATE", "1")
    assert in_a_worker([0], transform=module.look) == [("first", os.getpid(), "ID", "early")]
    with pytest.raises(aloader.LoaderError, match="Label has other values, as for CAT,"):
        in_a_worker([0], transform=module.label)


def test_functions_that_share_a_name_or_a_line_are_told_apart(write):
    source = """
        STEPS = []
        @STEPS.append
        def _(): return "first"
        @STEPS.append
        def _(): return "second"
        @STEPS.append
        def _(): return "third"
        PAIR = [lambda: "left", lambda: "right"]
        def look(_): return " ".join(step() for step in STEPS + PAIR)
    """
    module = imported(write, source)
    with aloader.Loader([0], None, transform=module.look, workers=1) as loader:
        assert list(loader) == ["first second third left right"]
        module.PAIR.reverse()
        assert list(loader) == ["first second third right left"]
        module.STEPS[0] = module.STEPS[1]
        assert list(loader) == ["second second third right left"]


def checker():
    def check(number):
        assert number < 1, "too large"

    return check


CHECK = checker()


def checked(number):
    return CHECK(number)


def test_code_that_an_import_hook_has_rewritten_isnt_sent():
    """pytest has done so to this module, whose asserts now need globals that a worker lacks."""
    with pytest.raises(AssertionError, match="too large"):
        in_a_worker([1], transform=checked)


def test_workers_have_a_module_as_it_was_reloaded(write):
    module = imported(write, "SIZE = 1\ndef look(_): return SIZE")
    with aloader.Loader([0], None, transform=lambda at: module.look(at), workers=1) as loader:
        assert list(loader) == [1]
        write("SIZE = 1\ndef look(_): return SIZE + 100")
        importlib.reload(module)
        assert list(loader) == [101]


def test_a_function_that_was_imported_before_a_reload_stays_as_it_was(write, tmp_path):
    module = imported(write, "def word(): return 'old'")
    (tmp_path / "own_user.py").write_text("from own_edited import word\ndef look(_): return word()")
    importlib.invalidate_caches()
    look = importlib.import_module("own_user").look
    try:
        with aloader.Loader([0], None, transform=look, workers=1) as loader:
            assert list(loader) == ["old"]
            write("def word(): return 'new'")
            importlib.reload(module)
            assert list(loader) == [look(0)] == ["old"]
    finally:
        del sys.modules["own_user"]


def test_a_deleted_attribute_is_gone_where_the_code_computes_its_name(write):
    source = """
        class Data:
            use_flips = True
            def __len__(self): return 1
            def __getitem__(self, index): return getattr(self, "use_" + self.step, False)
    """
    (dataset := (module := imported(write, source)).Data()).step = "flips"
    with aloader.Loader(dataset, None, workers=1) as loader:
        assert list(loader) == [True]
        del module.Data.use_flips
        assert list(loader) == [False]


def test_asking_for_an_attribute_doesnt_make_other_globals_renew_the_workers(write):
    source = """
        import os, own_edited
        LOSSES, SIZE = [], 1
        def look(sample): return os.getpid(), hasattr(sample, "real"), own_edited.SIZE
    """
    module = imported(write, source)
    with aloader.Loader([0], None, transform=module.look, workers=1) as loader:
        first = list(loader)
        module.LOSSES.append(0.5)
        assert list(loader) == first


def test_a_function_that_the_program_has_wrapped_still_has_its_modules_globals(write):
    source = """
        def start(_):
            global OFFSET
            OFFSET = 100
        def shift(number): return number + OFFSET
        OFFSET, STEPS = 0, [shift]
        def look(number): return STEPS[0](number)
    """
    module = imported(write, source)
    module.shift = functools.wraps(module.shift)(lambda number: None)
    assert in_a_worker([1], transform=module.look, worker_init=module.start) == [101]


@pytest.mark.parametrize("changed", [["FIRST"], ["FIRST", "SECOND"]])
@pytest.mark.parametrize("gain", ["2", "gain"])
def test_a_factorys_other_function_of_the_same_name_is_no_edit(write, changed, gain):
    source = f"""
        def make(gain):
            if gain:
                def apply(number): return number * {gain}
            else:
                def apply(number): return -number
            return apply
        FIRST, SECOND = make(2), make(2)
        def look(number): return FIRST(number), SECOND(number)
    """
    module = imported(write, source)
    for name in changed:
        setattr(module, name, module.make(0))
    assert in_a_worker([1], transform=module.look) == [module.look(1)]


def test_workers_have_code_that_was_swapped_in_place(write):
    """As a notebook's autoreload does it."""
    module = imported(write, "def look(_): return 1")
    with aloader.Loader([0], None, transform=module.look, workers=1) as loader:
        assert list(loader) == [1]
        exec("def look(_): return 2", scope := {})
        module.look.__code__ = scope["look"].__code__
        assert list(loader) == [2]


def test_workers_have_a_global_that_is_read_through_its_own_module(write):
    source = "import sys\nSIZE = 1\ndef look(_): return getattr(sys.modules[__name__], 'SIZE')"
    module = imported(write, source)
    module.SIZE = 2
    assert in_a_worker([0], transform=module.look) == [2]
