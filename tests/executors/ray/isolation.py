"""A local Ray that can reach nothing but itself.

By default Ray contacts cloud metadata addresses and a public DNS address. So it is started only in
a network namespace that has no interface but loopback, and with those look-ups switched off.
"""

import contextlib
import fcntl
import os
import socket
import struct
import tempfile
from pathlib import Path

from tests.scripts import ROOT, in_own_group

_SIOCSIFFLAGS, _UP = 0x8914, 1


def run_isolated(command, timeout):
    """The exit status and output of a command that may call ``start_ray``."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    # Short, because Ray makes sockets in it.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": home,
            "PYTHONPATH": str(ROOT),
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with in_own_group([*unshare, *command], environment, ROOT) as process:
            out, err = process.communicate(timeout=timeout)
    return process.returncode, out, err


def start_ray(cpus=4):
    assert os.environ.get("RAY_USAGE_STATS_ENABLED") == "0", "use run_isolated"
    assert Path.home().joinpath("ray_bootstrap_config.yaml").exists(), "use run_isolated"
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use run_isolated"
    with contextlib.closing(socket.socket()) as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP))

    import ray

    ray.init(
        address="local",
        _node_ip_address="127.0.0.1",
        include_dashboard=False,
        num_gpus=0,
        resources={"TPU": 0},
        num_cpus=cpus,
        object_store_memory=500_000_000,
        logging_level="error",
    )
    return ray
