"""States in files."""

import asyncio
import collections
import enum
import errno
import json
import os
import random
import signal
import stat
import sys
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from aloader import Loader, StateError, load_state, save_state
from tests.optional import torch, with_torch
from tests.scripts import run_script, started
from tests.support import soon

OLD, NEW = {"step": 1}, {"step": 2}
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = leaves | st.sampled_from(["$tuple", "$dict", "$"]) | st.tuples(st.integers())
values = st.recursive(
    leaves, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner)
)


@pytest.fixture
def path(tmp_path):
    """A file that holds ``OLD``, alone in its folder."""
    path = tmp_path / "states" / "state.json"
    path.parent.mkdir()
    asyncio.run(save_state(OLD, path))
    return path


async def assert_holds_only(path, state):
    assert await load_state(path) == state
    assert list(path.parent.iterdir()) == [path]


async def test_a_loader_resumes_from_a_file(path):
    saver, loader = (Loader(range(9), 3, shuffle=True, workers=0) for _ in range(2))
    next(batches := iter(saver))
    await save_state(saver.state_dict(), str(path))
    assert json.loads(path.read_text())["state"] == saver.state_dict()
    await assert_holds_only(path, saver.state_dict())
    loader.load_state_dict(await load_state(path))
    assert np.array_equal(list(loader), list(batches))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.dictionaries(keys, values, max_size=3))
def test_builtins_come_back_unchanged(path, state):
    asyncio.run(save_state(state, path))
    json.loads(path.read_text(), parse_constant=pytest.fail)
    assert repr(asyncio.run(load_state(path))) == repr(state)


@pytest.mark.torch
async def test_tensors_come_back_unchanged(path):
    state = {"tensors": [torch.tensor(1.5), torch.ones(2, 3, dtype=torch.int8).T]}
    await save_state(state, path)
    assert repr(await load_state(path)) == repr(state)


async def test_arrays_and_the_states_of_generators_come_back_unchanged(path):
    state = {
        "arrays": [np.arange(6, dtype=">i2").reshape(2, 3).T, np.empty((0, 2)), np.array(1j)],
        "scalars": [np.float64(0.1), np.uint64(2**64 - 1), np.bool_(True)],
        "generators": [random.getstate(), np.random.default_rng(1).bit_generator.state],
    }
    await save_state(state, path)
    found = await load_state(path)
    assert repr(found) == repr(state)
    assert [type(each) for each in found["scalars"]] == [np.float64, np.uint64, np.bool_]


@pytest.mark.parametrize(
    "make",
    [
        object,
        lambda: {1},
        lambda: collections.Counter("a"),
        lambda: enum.IntEnum("Kind", "A").A,
        lambda: np.array([None]),
        with_torch(lambda: torch.ones(1, dtype=torch.bfloat16)),
        with_torch(lambda: torch.ones(1, requires_grad=True)),
    ],
)
async def test_what_would_come_back_changed_is_refused_by_its_path(path, make):
    with pytest.raises(StateError, match=r"state\['sampler'\]\[0\] is a"):
        await save_state({"sampler": [make()]}, path)
    await assert_holds_only(path, OLD)


async def test_swapped_arguments_and_a_cycle_are_refused(path):
    with pytest.raises(TypeError, match="state must be a dict"):
        await save_state(path, NEW)
    state = {}
    state["self"] = state
    with pytest.raises(StateError, match="contains itself"):
        await save_state(state, path)


@pytest.mark.torch
async def test_the_first_format_still_loads(path):
    path.write_text(
        '{"version": 1, "checksum": 4028282794, "state": {"$dict": [[1, {"$tuple": [{"$bytes":'
        ' "YQ=="}, {"$float": "inf"}]}], ["b", [{"$array": ["<i2", [1], "AQA="]}, {"$scalar": '
        '["|u1", [], "Ag=="]}, {"$tensor": ["<i8", [1], "AwAAAAAAAAA="]}]]]}}'
    )
    expected = {1: (b"a", float("inf")), "b": [np.array([1], "i2"), np.uint8(2), torch.tensor([3])]}
    assert repr(await load_state(path)) == repr(expected)


async def test_a_file_that_is_cut_or_changed_anywhere_is_refused(path):
    await save_state({"sampler": (15, "a")}, path)
    whole = path.read_bytes().strip()
    damaged = [b"[]", b"null", b"{}", b"\xff\0", b"[" * 100_000, json.dumps(OLD).encode()]
    for at in range(len(whole)):
        damaged += [whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]]
    for data in damaged:
        path.write_bytes(data)
        with pytest.raises(StateError, match=r"state\.json.* damaged"):
            await load_state(path)


async def test_a_newer_file_asks_for_an_upgrade(path):
    path.write_text('{"version": 2}')
    with pytest.raises(StateError, match="Upgrade"):
        await load_state(path)


async def test_a_bad_path_is_an_os_error_that_names_it_and_leaves_nothing(path):
    with pytest.raises(FileNotFoundError):
        await load_state(path.parent / "absent")
    with pytest.raises(FileNotFoundError, match=r"absent[/\\]+state\.json"):
        await save_state(NEW, path.parent / "absent" / "state.json")
    with pytest.raises(PermissionError if sys.platform == "win32" else IsADirectoryError):
        await save_state(NEW, path.parent)
    assert list(path.parent.parent.iterdir()) == [path.parent]


@pytest.mark.posix
async def test_a_link_and_the_files_mode_are_kept(path, tmp_path):
    path.chmod(0o600)
    (link := tmp_path / "latest").symlink_to(path)
    await save_state(NEW, link)
    await assert_holds_only(path, NEW)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


async def test_the_file_is_flushed_before_the_renaming_and_the_folder_after(path, monkeypatch):
    flushed, fsync = [], os.fsync

    def noting(descriptor):
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        flushed.append((is_folder, json.loads(path.read_text())["state"]))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    await save_state(NEW, path)
    assert flushed == [(False, OLD), (True, NEW)][: 1 if sys.platform == "win32" else 2]


async def test_saves_at_once_leave_one_of_them_whole(path):
    await asyncio.gather(*(save_state({"n": [n] * 5000}, path) for n in range(8)))
    await assert_holds_only(path, {"n": (await load_state(path))["n"][:1] * 5000})


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.both_loops
async def test_a_cancelled_save_ends_before_it_raises(path, monkeypatch, fails):
    reached, release = threading.Event(), threading.Event()

    def slow(descriptor):
        reached.set()
        assert release.wait(60)
        if fails:
            raise OSError(errno.EIO, "failed")

    monkeypatch.setattr(os, "fsync", slow)
    saving = asyncio.create_task(save_state(NEW, path))
    await soon(reached.is_set)
    for _ in range(5):
        saving.cancel()
        await asyncio.sleep(0)
    done = saving.done()
    release.set()
    assert not done
    with pytest.raises(asyncio.CancelledError):
        await saving
    await assert_holds_only(path, OLD if fails else NEW)


@pytest.mark.posix
def test_a_kill_in_mid_write_leaves_the_old_file_whole(path, tmp_path):
    # The kernel ends a process with SIGXFSZ inside the write that passes the limit.
    source = f"""
        import resource
        save = aloader.save_state
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        run(save({{"large": "x" * 500_000}}, {str(path)!r}))
    """
    with started(tmp_path, source) as process:
        assert process.wait(120) == -signal.SIGXFSZ
    assert [each.stat().st_size for each in path.parent.iterdir() if each != path] == [200_000]
    assert asyncio.run(load_state(path)) == OLD
    asyncio.run(save_state(NEW, path))
    assert asyncio.run(load_state(path)) == NEW


@pytest.mark.posix
def test_running_out_of_room_is_an_error_that_leaves_only_the_old_file(path, tmp_path, loop_module):
    source = f"""
        import resource
        save = aloader.save_state
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        try:
            run(save({{"large": "x" * 500_000}}, {str(path)!r}))
        except OSError as error:
            print(error.errno, error.filename)
    """
    assert run_script(tmp_path, source, loop_module)[0] == f"{errno.EFBIG} {path}\n"
    asyncio.run(assert_holds_only(path, OLD))


@pytest.mark.both_loops
async def test_saves_land_in_order_even_when_every_task_is_cancelled(tmp_path, monkeypatch, gate):
    fsync, path = os.fsync, tmp_path / "state.json"

    def slow_at_first(descriptor):
        if not gate.notes():
            gate.note(1)
            gate.wait()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", slow_at_first)
    first = asyncio.create_task(save_state({"step": 1}, path))
    await soon(gate.notes)
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    second = asyncio.create_task(save_state({"step": 2}, path))
    finished, _ = await asyncio.wait([first, second], timeout=0.1)
    gate.open()
    await asyncio.wait([first, second])
    assert not finished and first.cancelled()
    assert await load_state(path) == {"step": 2}
