"""Running out of shared memory or descriptors is a slower path, or an error with the amounts."""

import re

import pytest

from tests.scripts import run_script

_TOOLS = """
    import warnings
    from aloader.memory import segments

    def use_up_descriptors(leave=0):
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        taken = []
        try:
            while True:
                taken.append(os.dup(2))
        except OSError:
            for _ in range(leave):
                os.close(taken.pop())
        return taken

    def reach_the_commit_limit(*_):
        # Wine has no such limit, so Windows's answer is given in the place of the call.
        import ctypes
        from aloader._util import win32

        def refuse(*_):
            ctypes.set_last_error(1455)
            win32._check_new(None, None, None)

        win32.CreateFileMapping = refuse

    def check(batches, count):
        seen = []
        for batch in batches:
            assert_whole(batch)
            seen += batch["index"].tolist()
        assert seen == list(range(count))

    warnings.simplefilter("always")
    warned = []
    warnings.showwarning = lambda message, *_: warned.append(print("warning:", message))
"""


def in_small_dev_shm(folder, source):
    mount = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    return run_script(folder, _TOOLS + source, prefix=prefix)[0]


@pytest.mark.linux
def test_batches_that_dont_fit_in_dev_shm_go_through_pipes(tmp_path):
    source = """
    segments.probe_for = lambda _: None
    check(aloader.Loader(Made(400, picture), 20, workers=2), 400)
    """
    (warning,) = in_small_dev_shm(tmp_path, source).splitlines()
    assert re.search(r"slower: .* 1,7..,... bytes .* 1,048,576 bytes free of 1,048,576", warning)


@pytest.mark.posix
def test_a_dataset_that_doesnt_fit_is_an_error_with_the_amounts(tmp_path):
    source = """
    import aloader.executors.processes, psutil, resource
    loader = aloader.Loader(np.zeros((6, 10**8), np.uint8), workers=1)
    room = psutil.Process().memory_info().vms + 4 * 10**8
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    try:
        list(loader)
    except aloader.LoaderError as error:
        print(error)
    """
    assert re.search(r"600,00.,... bytes .* bytes free", run_script(tmp_path, _TOOLS + source)[0])


@pytest.mark.posix
@pytest.mark.parametrize("dataset", ["Made(200, picture)", "Live()"])
def test_a_worker_without_descriptors_uses_its_pipe(tmp_path, dataset):
    source = f"""
    def initialise(number):
        if number == 0:
            use_up_descriptors()

    class Live:
        def __iter__(self):
            return map(picture, range(200))

    with aloader.Loader({dataset}, 2, workers=2, worker_init=initialise) as loader:
        eventually(lambda: check(loader, 200) or warned)
        check(loader, 200)
    """
    lines = run_script(tmp_path, _TOOLS + source)[0].splitlines()
    assert len(lines) == 1 and "of this process's 100 descriptors, and 0 are free" in lines[0]


@pytest.mark.posix
def test_a_consumer_without_descriptors_gets_every_batch_and_slabs_again_later(tmp_path):
    source = """
    dataset = Made(40, lambda index: picture(index) if os.path.exists("large") else index)
    with aloader.Loader(dataset, 2, workers=1) as loader:
        list(loader)
        open("large", "w").close()
        taken = use_up_descriptors()
        check(loader, 40)
        assert loader.stats().slabs == 0
        for descriptor in taken:
            os.close(descriptor)
        eventually(lambda: check(loader, 40) or loader.stats().slabs)
    """
    lines = run_script(tmp_path, _TOOLS + source)[0].splitlines()
    assert len(lines) == 1 and "0 are free" in lines[0]


@pytest.mark.posix
@pytest.mark.parametrize("leave", [0, 2, 4, 8])
def test_too_few_descriptors_to_start_is_an_error_with_the_amounts(tmp_path, leave):
    source = f"""
    import aloader.executors.processes
    loader = aloader.Loader(range(4), workers=2)
    use_up_descriptors({leave})
    try:
        list(loader)
    except aloader.LoaderError as error:
        print(error)
    loader.close()
    """
    assert re.search(r"needs \d+ of .* 100 descriptors", run_script(tmp_path, _TOOLS + source)[0])


@pytest.mark.windows
def test_at_the_commit_limit_batches_go_through_pipes_and_a_dataset_is_an_error(tmp_path):
    source = """
    check(aloader.Loader(Made(60, picture), 20, workers=1, worker_init=reach_the_commit_limit), 60)
    reach_the_commit_limit()
    try:
        list(aloader.Loader(np.zeros((6, 10**6), np.uint8), workers=1))
    except aloader.LoaderError as error:
        print(error)
    """
    warning, error = run_script(tmp_path, _TOOLS + source)[0].splitlines()
    assert re.search(r"slower: .* 1,7..,... bytes .* limit has [\d,]{9,} bytes free of", warning)
    assert re.search(r"6,00.,... bytes .* limit has [\d,]{9,} bytes free of", error)
