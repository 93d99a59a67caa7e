"""The loaders being compared, and the settings worth trying for each.

Each library has its own module, which only that library's runs import.
"""

import importlib
from dataclasses import dataclass, field
from typing import Any

from benchmarks.harness import Trial
from benchmarks.workloads import WORKLOADS

Settings = dict[str, Any]
Knobs = dict[str, list[Any]]

_THREAD_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# What aloader gives its workers. A peer's user could set it too, and it helps with large samples.
_PAST_THE_CACHE = {"GLIBC_TUNABLES": "glibc.cpu.x86_non_temporal_threshold=0x80000"}
_LARGE_SAMPLES = {"ready", "fresh", "clips"}


@dataclass(frozen=True)
class Contender:
    """One way to load. `runner` names a function in this package that returns samples a second.

    `async_knobs` replaces `knobs` for an async workload, where the samples in flight are fixed.
    """

    title: str
    runner: str
    knobs: Knobs = field(default_factory=dict)
    async_knobs: Knobs | None = None
    peer: bool = True

    def knobs_for(self, workload: str) -> Knobs:
        if WORKLOADS[workload].in_flight and self.async_knobs is not None:
            return self.async_knobs
        if workload in _LARGE_SAMPLES and not self.runner.startswith("with_aloader"):
            return self.knobs | {"past_the_cache": [True, False]}
        return self.knobs

    def trial(self, workload: str, inputs: Settings, settings: Settings, seconds: float) -> Trial:
        options = dict(settings)
        env = dict.fromkeys(_THREAD_POOLS, str(options.pop("native_threads", 1)))
        env |= _PAST_THE_CACHE if options.pop("past_the_cache", False) else {}
        arguments = {"workload": workload, "inputs": inputs, "seconds": seconds}
        return Trial(measure, {"runner": self.runner, **arguments, "options": options}, env)


# Only torch's own collation uses a native thread pool, and torch limits that to one thread in a
# worker. For everyone else more native threads would only be idle.
CONTENDERS = {
    "aloader": Contender(
        "aloader",
        "with_aloader.processes",
        {"workers": [2, 1, 3], "prefetch": [2, 3, 4, 32, 256, 512]},
        {"workers": [2], "prefetch": [2, 8, 16], "concurrency": [128]},
        peer=False,
    ),
    "torch-0": Contender(
        "torch, no workers",
        "with_torch.in_process",
        {"collate": ["torch", "numpy"], "native_threads": [1, 2]},
    ),
    "torch-2": Contender(
        "torch, 2 workers",
        "with_torch.processes",
        {"collate": ["torch", "numpy"], "prefetch_factor": [2, 4, 16], "in_order": [True, False]},
    ),
    "spdl-threads": Contender(
        "SPDL, threads",
        "with_spdl.threads",
        {
            "threads": [0, 1, 2, 4],
            "buffer": [2, 16],
            "order": ["completion", "input"],
            "thread_queue": [True, False],
        },
        # In the order of input, it has more samples in flight than the workload allows.
        {"buffer": [2, 16], "order": ["completion"], "thread_queue": [True, False]},
    ),
    "spdl-processes": Contender(
        "SPDL, 2 processes",
        "with_spdl.processes",
        {"buffer": [1, 2, 4, 16, 64], "pool": [True, False]},
    ),
    "grain-threads": Contender(
        "Grain, threads",
        "with_grain.threads",
        {"collate": ["numpy", "grain"], "threads": [0, 2, 4], "ahead": [1, 2]},
        {"ahead": [1, 2]},
    ),
    "grain-processes": Contender(
        "Grain, 2 processes",
        "with_grain.processes",
        {"collate": ["numpy", "grain"], "threads": [0, 2], "worker_buffer": [1, 4, 16]},
        {"worker_buffer": [1, 4, 16]},
    ),
    "limit": Contender("limit (no delivery)", "limit.processes", peer=False),
}


def measure(
    runner: str, workload: str, inputs: Settings, seconds: float, options: Settings
) -> float:
    """Make one timed run in this process."""
    module, function = runner.split(".")
    run = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    chosen = WORKLOADS[workload]
    return run(chosen, chosen.dataset(**inputs), seconds, **options)
