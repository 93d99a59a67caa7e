"""The entry point for the package ``lightning``."""

from lightning.pytorch import Callback, __version__  # type: ignore[attr-defined]

from aloader.integrations.lightning.hooks import ResumeHooks


class ResumeLoaders(ResumeHooks, Callback):
    """Resumes aloader's training loaders exactly. Without one, it does nothing."""

    _release = __version__
