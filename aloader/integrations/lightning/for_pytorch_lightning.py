"""The entry point for the package ``pytorch_lightning``."""

from pytorch_lightning import Callback, __version__  # type: ignore[attr-defined]

from aloader.integrations.lightning.hooks import ResumeHooks


class ResumeLoadersOfPyTorchLightning(ResumeHooks, Callback):
    """Resumes aloader's training loaders exactly. Without one, it does nothing."""

    _release = __version__
