"""A fresh interpreter's start: it takes over the pipes, and serves jobs or forks.

Only the standard library is imported until the pipes are private and the lifeline is held.
"""

from __future__ import annotations

import sys

from aloader.worker import system
from aloader.worker.alarm import Alarm
from aloader.worker.channel import Channel
from aloader.worker.ending import run, set_up_output


def main(lifeline: str, parents_stdout: str, patience: str, control: str) -> None:
    """With ``control``, the descriptor of a socket, it becomes the template if it can."""

    def work() -> None:
        system.set_up(lifeline)
        channel = Channel(*system.take_pipes(parents_stdout), float(patience), Alarm())
        set_up_output()

        from aloader.wire import module_homes
        from aloader.worker.serve import serve

        setup = channel.receive_setup()
        sys.argv[:] = setup.argv
        module_homes.look_in(setup.homes)
        if control == "-":
            serve(channel, setup)
        else:
            from aloader.worker.forked import serve_forks_or_jobs

            serve_forks_or_jobs(channel, setup, int(control), float(patience))

    run(work)
