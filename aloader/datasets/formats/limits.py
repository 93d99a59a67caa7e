"""Limits on what a file may hold, so that a bad file gives an error and doesn't exhaust memory."""

MAX_RECORD_BYTES = 1 << 30
"""One sample as it is stored: a line, a row, or the members of a tar that share a key."""
MAX_NESTING = 100
"""Lists and objects inside each other, in JSON."""
MAX_HEADER_BYTES = 1 << 20
"""A tar's extended header, such as a long name."""
MAX_UNPACKED_ARRAY_BYTES = 64 << 30
"""One compressed array of a ``.npz`` file, which is decompressed into the cache."""
