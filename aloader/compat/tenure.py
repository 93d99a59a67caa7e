"""The time for which a ``DataLoader``'s workers stay: one pass, unless they are persistent.

The engine outlasts them, with its slabs and its device's stream.
"""

from __future__ import annotations

from aloader._util.threads import call_on
from aloader.engine.engine import Engine
from aloader.engine.outbox import Outbox


class Tenure:
    def __init__(self, engine: Engine) -> None:
        self.replaced = False
        """Whether the engine has been given other workers, which a late ``end`` must leave."""
        self._engine, self._over = engine, Outbox()

    def end(self) -> None:
        """Takes no lock and doesn't wait, so that a finaliser may call it."""
        if not self._engine.inherited:
            call_on(self._engine.loop, self._dismiss)

    def wait_blocking(self) -> None:
        """After ``end``: until the workers have gone."""
        while self._is_ending():
            self._over.wait_blocking()

    async def wait(self) -> None:
        while self._is_ending():
            await self._over.wait()

    def _is_ending(self) -> bool:
        return not (self._over.ended or self._engine.has_failed or self._engine.inherited)

    def _dismiss(self) -> None:
        if self.replaced:
            self._over.end()
        else:
            self._engine.executor.dismiss(self._over.end)
