"""The time for which a ``DataLoader``'s workers stay: one pass, unless they are persistent.

The engine outlasts them, with its slabs and its device's stream.
"""

from __future__ import annotations

import weakref

from aloader._util.threads import call_on
from aloader.engine.engine import Engine
from aloader.engine.outbox import Outbox


class Tenure:
    def __init__(self, engine: Engine) -> None:
        self.replaced = False
        """Whether the engine has been given other workers, which a late ``end`` must leave."""
        # A failed engine's error leads to the iterator, whose finaliser holds this.
        self._engine, self._over = weakref.ref(engine), Outbox()

    def end(self) -> None:
        """Takes no lock and doesn't wait, so that a finaliser may call it."""
        if (engine := self._engine()) is not None and not engine.inherited:
            call_on(engine.loop, self._dismiss, engine)

    def wait_blocking(self) -> None:
        """After ``end``: until the workers have gone."""
        while self._is_ending():
            self._over.wait_blocking()

    async def wait(self) -> None:
        while self._is_ending():
            await self._over.wait()

    def _is_ending(self) -> bool:
        engine = self._engine()
        return not (self._over.ended or engine is None or engine.has_failed or engine.inherited)

    def _dismiss(self, engine: Engine) -> None:
        if self.replaced:
            self._over.end()
        else:
            engine.executor.dismiss(self._over.end)
