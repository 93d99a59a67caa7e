"""The last steps of decoding, on a torch device. Only ``unfinished`` is imported by workers."""
