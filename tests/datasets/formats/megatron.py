"""Writing Megatron's and llm.c's token files."""

import struct

import numpy as np

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}


def write_megatron(prefix, sequences, dtype="uint16", marks=None):
    """By default each sequence is a document."""
    lengths = np.array([*map(len, sequences)], "<i4")
    offsets = (lengths.cumsum() - lengths) * np.dtype(dtype).itemsize
    marks = np.array(range(len(lengths) + 1) if marks is None else marks, "<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, CODES[dtype], len(lengths), len(marks))
    with open(f"{prefix}.idx", "wb") as index:
        index.write(header + lengths.tobytes() + offsets.astype("<i8").tobytes() + marks.tobytes())
    np.array([token for each in sequences for token in each], dtype).tofile(f"{prefix}.bin")
    return prefix


def llm_c(tokens, magic=20240520, version=1, dtype="<u2"):
    header = struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0")
    return header + np.array(tokens, dtype).tobytes()
