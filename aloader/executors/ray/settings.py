"""``RayWorkers``: how many actors a loader is to use, and their options."""

from __future__ import annotations

from typing import Any

from aloader._util import checks
from aloader.errors import require

_OURS = {
    "max_restarts": "the loader replaces lost actors itself",
    "max_task_retries": "the loader runs lost jobs again itself",
    "max_concurrency": "pass concurrency to the loader",
    "concurrency_groups": "pass concurrency to the loader",
    "max_pending_calls": "pass prefetch to the loader",
    "lifetime": "the actors end with the loader",
    "name": "each loader has actors of its own",
    "get_if_exists": "each loader has actors of its own",
}


class RayWorkers:
    """A value for ``workers``, to make batches on the cluster that ``ray.init`` has joined.

    Args:
        n: The number of workers. Each is one actor.
        **actor_options: As for ``ray.remote``, such as ``num_cpus`` (1 by default), ``resources``,
            ``runtime_env`` and ``scheduling_strategy``. Those for restarts, concurrency, names and
            lifetimes are refused, since the loader decides them.
    """

    def __init__(self, n: int, **actor_options: Any) -> None:
        self._count = checks.integer("n", n, 1)
        for name in actor_options.keys() & _OURS.keys():
            raise ValueError(f"RayWorkers can't take {name}: {_OURS[name]}")
        self._options: dict[str, Any] = {"num_cpus": 1, **actor_options}
        ray = require("ray", "ray", "RayWorkers")
        ray.remote(**self._options)(type("Checked", (), {}))

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        return f"RayWorkers({self._count}{options})"
