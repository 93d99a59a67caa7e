"""The fit's iterator: how far it reads ahead, and which of its combined loaders have run out."""

from __future__ import annotations

from typing import Any

from aloader.integrations import steering


def ahead(trainer: Any) -> int:
    return len(getattr(trainer.fit_loop._data_fetcher, "batches", ()))


def cycled(trainer: Any) -> list[bool]:
    """In the mode "max_size_cycle", an epoch with no length ends when all of these are true."""
    flags = getattr(trainer.fit_loop._combined_loader._iterator, "_consumed", ())
    return list(flags) if any(flags) else []


def reopen(trainer: Any, ended: list[Any], flags: list[bool]) -> None:
    """Make the iterator again, over loaders that have been loaded.

    The state of a loader that has ``ended`` leads to its next pass, which this epoch isn't owed.
    """
    fetcher, combined = trainer.fit_loop._data_fetcher, trainer.fit_loop._combined_loader
    reset = fetcher.reset

    def before_reading_ahead() -> None:
        reset()
        for number, loader in enumerate(combined.flattened):
            if any(loader is each for each in ended):
                combined._iterator.iterators[number] = iter(())
                steering.begin_with_iterator(loader)
        if flags:
            combined._iterator._consumed = list(flags)

    with steering.replaced(fetcher, "reset", before_reading_ahead):
        iter(fetcher)
