import pytest
import torch

from aloader import Loader
from aloader.devices import Device
from aloader.devices.choice import choose_device
from tests.scripts import run_script
from tests.support import Made


class Mine(Device):
    def open_stream(self):
        raise AssertionError("choosing a device must not open it")


def test_a_plug_in_is_used_as_it_is():
    device = Mine()
    assert choose_device(device) is device


@pytest.mark.parametrize("device", [0, True, b"cpu", ["cpu"], Mine, torch.float32], ids=repr)
def test_what_is_no_device_is_refused_with_the_choices(device):
    with pytest.raises(TypeError, match=r"^device must be a torch device.*JAX.*PyOpenCL"):
        Loader(Made(4), device=device)


@pytest.mark.parametrize("name", ["", "gpu", "CUDA", "cuda:", "cuda:-1", "cuda:x", "cpu "])
def test_a_bad_name_is_refused_with_examples(name):
    with pytest.raises(ValueError, match=f"^device='{name}' is not the name .* 'cuda:1'$"):
        Loader(Made(4), device=name)


@pytest.mark.parametrize("device", ["cuda:99", torch.device("cuda", 99), "xpu:99", "mps:9", "meta"])
def test_an_absent_device_is_refused_by_the_constructor(device):
    with pytest.raises(ValueError, match=r"^device=.* is not available: torch .*finds"):
        Loader(Made(4), device=device)


def test_without_a_gpu_bare_cuda_is_refused_and_names_the_build(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(ValueError, match="finds no cuda accelerator") as caught:
        Loader(Made(4), device="cuda")
    assert torch.__version__ in str(caught.value)


def test_an_absent_device_is_refused_alike_where_torch_raises_for_it(monkeypatch):
    def as_in_torch_2_6():
        raise RuntimeError("no accelerator")

    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", as_in_torch_2_6)
    with pytest.raises(ValueError, match="finds no mps accelerator"):
        Loader(Made(4), device="mps")


def test_without_torch_a_name_gives_the_install_command(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        sys.modules["torch"] = None
        try:
            aloader.Loader(Made(4), device="cuda")
        except ModuleNotFoundError as error:
            print(error)
        """,
    )
    assert out == "device='cuda' needs torch. Install it with: pip install torch\n"


@pytest.mark.parametrize(
    ("framework", "device"),
    [
        (None, "None"),
        (None, "__import__('aloader.testing').testing.SimulatedDevice()"),
        ("torch", "'cpu'"),
        ("jax", "__import__('jax').devices()[0]"),
        ("pyopencl", "__import__('tests.devices.pocl').devices.pocl.context()"),
    ],
)
def test_only_the_devices_framework_is_imported_and_by_no_worker(tmp_path, framework, device):
    out, _ = run_script(
        tmp_path,
        f"""
        def imported(_):
            return " ".join(name for name in ("torch", "jax", "pyopencl") if name in sys.modules)

        dataset = Made(2, lambda index: (index, imported(index)))
        with aloader.Loader(dataset, 2, workers=1, device={device}) as loader:
            [(_, in_worker)] = loader
        print([imported(0), *in_worker])
        """,
        env={"JAX_PLATFORMS": "cpu"},
    )
    assert out == f"{[framework or '', '', '']}\n"
