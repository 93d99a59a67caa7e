"""A resume's validation loaders, as far as they decide the training's batches.

A loader with persistent workers draws their seed at its first pass only. If an unbroken run has
that behind it, so must the resumed one, or the generators would be a draw further on.
"""

from __future__ import annotations

from typing import Any


def note(trainer: Any) -> dict[str, Any] | None:
    """None unless some loader has drawn its only seed."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    begun = [*map(_has_begun, _loaders(loop))]
    return {"begun": begun, "loaded_in": loop._last_val_dl_reload_epoch} if any(begun) else None


def resume(trainer: Any, noted: dict[str, Any] | None) -> None:
    if noted is None:
        return
    from aloader.compat.loader_state import generators_of

    loop = trainer.fit_loop.epoch_loop.val_loop
    if loop._combined_loader is None:  # Lightning waits for an epoch that validates.
        trainer.validating = True
        loop.setup_data()
        trainer.training = True
    loop._last_val_dl_reload_epoch = noted["loaded_in"]  # New loaders do draw.
    for loader, begun in zip(_loaders(loop), noted["begun"], strict=False):
        if begun and getattr(loader, "persistent_workers", False):
            with generators_of(loader).kept():
                iter(loader)


def _loaders(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def _has_begun(loader: Any) -> bool:
    if not getattr(loader, "persistent_workers", False):
        return False
    state = getattr(loader, "_aloader_state", None)
    return (getattr(loader, "_iterator", None) if state is None else state._seeds) is not None
