"""Megatron's pairs of files: tokens in a ``.bin``, and their documents in an ``.idx``."""
