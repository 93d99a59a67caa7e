"""Workers follow the program's environment and working directory, and still find its modules."""

import itertools
import os

import psutil
import pytest

import aloader
from aloader.executors import processes
from tests import resources
from tests.scripts import run_script
from tests.support import Made, eventually


def look(_):
    return os.environ.get("STAGE"), os.environ.get("WORKERS_OWN"), os.getcwd()


async def look_later(index):
    return look(index)


def mark(_):
    os.environ["WORKERS_OWN"] = "set"


@pytest.mark.parametrize("transform", [look, look_later])
@pytest.mark.parametrize("across_epochs", [None, True])
def test_each_pass_has_the_programs_own(monkeypatch, tmp_path, transform, across_epochs):
    options = {"workers": 2, "worker_init": mark, "across_epochs": across_epochs}
    with aloader.Loader(range(4), None, transform=transform, **options) as loader:
        assert set(loader) == {(None, "set", os.getcwd())}
        monkeypatch.setenv("STAGE", "later")
        assert set(loader) == {("later", "set", os.getcwd())}
        monkeypatch.chdir(tmp_path)
        assert set(loader) == {("later", "set", os.getcwd())}
        monkeypatch.delenv("STAGE")
        assert set(loader) == {(None, "set", os.getcwd())}


@pytest.mark.torch
def test_a_change_leaves_a_stream_what_it_keeps_in_its_worker(monkeypatch, tmp_path):
    """torch's optimisers and Lightning set variables as they go."""
    from torch.utils import data

    class Counting(data.IterableDataset):
        passes = 0

        def __iter__(self):
            self.passes += 1
            yield self.passes

    with aloader.Loader(Counting(), None, workers=1) as loader:
        assert list(loader) == [1]
        monkeypatch.setenv("STAGE", "later")
        assert list(loader) == [2]
        monkeypatch.chdir(tmp_path)
        assert list(loader) == [3]


def test_a_generator_that_goes_on_has_them_beyond_what_was_read_ahead(monkeypatch):
    with aloader.Loader(itertools.count(), None, transform=look, workers=1) as loader:
        for stage in "first", "later":
            monkeypatch.setenv("STAGE", stage)
            assert [*itertools.islice(loader, 50)][-1] == look(0)


@pytest.mark.filterwarnings("ignore:.*worker 0")
@pytest.mark.parametrize("may_fork", [True, False])
def test_a_replacement_has_them_too_though_a_folder_has_gone(monkeypatch, tmp_path, may_fork):
    if not may_fork:
        monkeypatch.setattr(processes, "HAS_TEMPLATES", False)
    (passing := tmp_path / "passing").mkdir()
    monkeypatch.setenv("STAGE", "first")
    with aloader.Loader(Made(1, lambda at: (os.getpid(), look(at))), None, workers=1) as loader:
        for folder in passing, tmp_path, passing, tmp_path:
            monkeypatch.chdir(folder)
            ((pid, _),) = loader
            monkeypatch.setenv("STAGE", folder.name)
        passing.rmdir()
        psutil.Process(pid).kill()
        eventually(lambda: resources.is_gone(pid))
        ((later, seen),) = loader
    assert later != pid and seen == look(0)


@pytest.mark.parametrize("name", ["mine", "package.mine", "bare_folder.mine"])
def test_a_notebooks_modules_are_found_after_it_has_changed_its_folder(tmp_path, name):
    for place in "first", "second":
        path = tmp_path / place / f"{name.replace('.', '/')}.py"
        path.parent.mkdir(parents=True)
        path.write_text("def look(_): return __file__")
        if name.startswith("package"):
            path.with_name("__init__.py").touch()
    source = f"""
        sys.path.insert(0, "")
        os.chdir("first")
        from {name} import look
        for folder in "../second", "..":
            os.chdir(folder)
            with aloader.Loader([0], None, transform=look, workers=1) as loader:
                assert list(loader) == [look(0)]
    """
    run_script(tmp_path, source)


def test_modules_are_found_that_no_path_leads_to(tmp_path):
    (tmp_path / "trials").mkdir()
    for name in "first", "config", "later":
        (tmp_path / f"trials/{name}.py").write_text(f"def look(_): return {name!r}")
    source = """
        import importlib.util
        spec = importlib.util.spec_from_file_location("config", "trials/first.py")
        sys.modules["config"] = chosen = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(chosen)
        with aloader.Loader([0], None, transform=lambda at: chosen.look(at), workers=1) as loader:
            assert list(loader) == ["first"]
            sys.path.append(os.path.abspath("trials"))
            import later as chosen
            sys.path.pop()
            assert list(loader) == ["later"]
    """
    run_script(tmp_path, source)


def test_a_module_that_stands_in_for_a_moved_one_does_so_in_workers(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").touch()
    (tmp_path / "package/sizes.py").write_text("SIZE = 1")
    (tmp_path / "sizes.py").write_text(
        "import sys, package.sizes\nsys.modules[__name__] = package.sizes"
    )
    (tmp_path / "mine.py").write_text("def look(_):\n    import sizes\n    return sizes.SIZE")
    source = """
        import mine, sizes
        sizes.SIZE = 9
        with aloader.Loader([0], None, transform=mine.look, workers=1) as loader:
            assert list(loader) == [9]
    """
    run_script(tmp_path, source)
