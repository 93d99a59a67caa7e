"""Each test is a script: JAX fixes its devices once for a process, and keeps threads running."""

import textwrap

import pytest

from tests.scripts import run_script, started
from tests.storage.servers import reserved_port

ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_X64": "0",
    "XLA_FLAGS": "--xla_force_host_platform_device_count=4",
}
PRELUDE = """
import warnings
import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

def sharded(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()).reshape(2, -1), ("a", "b")), P(*spec))

def load(batches, device):
    return run(outcomes(aloader.Loader(batches, None, workers=0, device=device)))

def shard_shape(array):
    return array.addressable_shards[0].data.shape
"""


def check(folder, source, **variables):
    run_script(folder, PRELUDE + textwrap.dedent(source), env=ENVIRONMENT | variables)


def test_device_transform_may_donate_its_batch(tmp_path):
    check(
        tmp_path,
        """
        doubled = jax.jit(lambda batch: batch * 2, donate_argnums=0)
        options = {"device": sharded("a"), "device_transform": doubled}
        batches = list(aloader.Loader(range(4), 2, workers=0, **options))
        assert all(batch.is_ready() for batch in batches)
        assert [batch.tolist() for batch in batches] == [[0, 2], [4, 6]]
        """,
    )


def test_a_device_and_a_sharding_pass_the_conformance_check(tmp_path):
    check(
        tmp_path,
        """
        from aloader.devices.choice import choose_device
        from aloader.testing import check_device

        warnings.filterwarnings("ignore", "An array of shape")
        for target in (jax.devices()[2], sharded(), sharded("a")):
            check_device(choose_device(target))
        """,
    )


def test_kept_batches_stay_right_though_a_cpu_device_aliases_their_slabs(tmp_path):
    check(
        tmp_path,
        """
        for device, workers in [(jax.devices()[3], 1), (sharded("a"), 1), (jax.devices()[1], 0)]:
            with aloader.Loader(Made(200, picture), 4, workers=workers, device=device) as loader:
                batches = list(loader)
            del loader
            gc.collect()
            for batch in batches:
                assert_whole(batch)
                assert batch["image"].committed
                assert batch["image"].devices() == getattr(device, "device_set", {device})
            assert [i for batch in batches for i in batch["index"].tolist()] == [*range(200)]
        """,
    )


def test_batches_can_be_donated_and_closing_frees_their_slabs(tmp_path):
    check(
        tmp_path,
        """
        from tests import resources

        step = jax.jit(lambda image: image + 1, donate_argnums=0)
        with aloader.Loader(Made(200, picture), 4, workers=1, device=jax.devices()[1]) as loader:
            results = [step(batch["image"]) for batch in loader]
        assert [int(result[0, 0, 0]) for result in results] == [*range(1, 200, 4)]
        del results, loader
        eventually(lambda: (gc.collect(), not resources.mappings())[1], timeout=20)
        """,
    )


def test_a_script_may_end_in_the_middle_of_an_epoch(tmp_path):
    check(
        tmp_path,
        """
        batches = iter(aloader.Loader(Made(4000, picture), 40, workers=1, device=sharded("a")))
        batch = next(batches)
        """,
    )


def test_one_spec_serves_fields_of_every_rank(tmp_path):
    check(
        tmp_path,
        """
        fields = [np.arange(48).reshape(4, 6, 2), np.arange(4), np.array(5), np.zeros((0, 2))]
        [batch] = load([(*fields, "text")], sharded("a", "b", None))
        assert [shard_shape(array) for array in batch[:4]] == [(2, 3, 2), (2,), (), (0, 1)]
        assert all(np.array_equal(new, old) for new, old in zip(batch, fields))
        assert batch[0].sharding == sharded("a", "b", None)
        assert batch[4] == "text"
        """,
    )


def test_an_axis_that_does_not_divide_is_replicated_with_one_warning(tmp_path):
    check(
        tmp_path,
        """
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            with aloader.Loader(Made(14, picture), 8, workers=0, device=sharded(("a", "b"))) as it:
                batches = [*it, *it]
            [mixed] = load([np.ones((3, 4))], sharded("a", "b"))
        assert [shard_shape(batch["index"]) for batch in batches] == [(2,), (6,)] * 2
        assert batches[1]["index"].tolist() == [*range(8, 14)]
        assert_whole(batches[1])
        assert len(batches[1]["image"].devices()) == 4
        assert shard_shape(mixed) == (3, 2)
        first, second = (str(warning.message) for warning in seen)  # One for each loader.
        assert "(6, 200, 100)" in first and "drop_last=True" in first
        assert "(3, 4)" in second
        """,
    )


def test_64_bit_types_narrow_unless_a_value_would_overflow(tmp_path):
    check(
        tmp_path,
        """
        fit = [np.array([-2**31, 2**31 - 1]), np.array([2**32 - 1], np.uint64)]
        fit.append(np.array([0.5, -np.inf]))
        unfit = [np.array([0, 2**31]), np.array([-2**31 - 1, 0]), np.array([2**32], np.uint64)]
        unfit.append(np.array([np.inf, 1e300]))
        found = load(unfit + fit, jax.devices()[0])
        for error, value in zip(found[:4], [2**31, -2**31 - 1, 2**32, 1e300]):
            assert isinstance(error, OverflowError), error
            assert str(value) in str(error) and "JAX_ENABLE_X64" in str(error)
        assert [array.dtype.name for array in found[4:]] == ["int32", "uint32", "float32"]
        assert [array.tolist() for array in found[4:]] == [array.tolist() for array in fit]
        """,
    )


def test_with_x64_enabled_nothing_narrows(tmp_path):
    check(
        tmp_path,
        """
        [(large, fine)] = load([(np.array([2**40]), np.array([0.1]))], jax.devices()[0])
        assert (large.tolist(), fine.tolist()) == ([2**40], [0.1])
        """,
        JAX_ENABLE_X64="1",
    )


def test_a_bfloat16_tensor_becomes_a_bfloat16_array(tmp_path):
    check(
        tmp_path,
        """
        import torch

        [array] = load([torch.tensor([1.5, -2], dtype=torch.bfloat16)], jax.devices()[0])
        assert (array.dtype.name, array.tolist()) == ("bfloat16", [1.5, -2])
        """,
    )


def test_what_names_no_devices_is_refused(tmp_path):
    check(
        tmp_path,
        """
        import pytest

        mesh = sharded().mesh
        for device in (mesh, P("a"), jax.devices()):
            with pytest.raises(TypeError, match="^device must be"):
                aloader.Loader(Made(4), device=device)
        with pytest.raises(ValueError, match="^device=.* names no devices"):
            aloader.Loader(Made(4), device=NamedSharding(mesh.abstract_mesh, P("a")))
        """,
    )


@pytest.fixture
def address():
    with reserved_port() as port:
        yield f"127.0.0.1:{port}"


def test_across_processes_each_batch_is_its_ranks_part_of_a_global_array(tmp_path, address):
    source = PRELUDE + textwrap.dedent(
        f"""
        import pytest

        rank = int(os.environ["PROCESS"])
        jax.config.update("jax_cpu_collectives_implementation", None)
        jax.distributed.initialize(
            "{address}", 2, rank,
            cluster_detection_method="deactivate", coordinator_bind_address="{address}",
        )
        loader = aloader.Loader(
            Made(22, picture), 8, rank=rank, world_size=2, workers=0,
            device=sharded(("a", "b"), None),
        )
        batch, error = run(outcomes(loader))
        assert batch["image"].shape == (16, 200, 100)
        for array in batch.values():
            assert len(array.addressable_shards) == 4
            for shard in array.addressable_shards:
                rows = np.asarray(shard.data).reshape(2, -1)
                assert (rows.T == np.arange(16)[shard.index[0]]).all()
        assert isinstance(error, ValueError), error
        assert "drop_last=True" in error.__notes__[0]
        with pytest.raises(ValueError, match="belongs to another process"):
            aloader.Loader(Made(4), device=jax.local_devices(1 - rank)[0])
        """
    )

    def start(rank):
        (folder := tmp_path / str(rank)).mkdir()
        direct = {"no_proxy": "127.0.0.1", "no_grpc_proxy": "127.0.0.1"}
        return started(folder, source, env=ENVIRONMENT | direct | {"PROCESS": str(rank)})

    with start(0) as first, start(1) as second:
        errors = [process.communicate(timeout=120)[1] for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), errors


def test_a_jax_array_in_a_batch_goes_to_the_loaders_devices_too(tmp_path):
    check(
        tmp_path,
        """
        (batch,) = load([{"x": jax.numpy.arange(4)}], sharded("a"))
        assert shard_shape(batch["x"]) == (2,) and batch["x"].tolist() == [0, 1, 2, 3]
        """,
    )
