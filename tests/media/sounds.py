"""Audio files, as bytes."""

import functools
import io

import numpy as np
import soundfile

KINDS = {
    "wav": {"format": "WAV"},
    "flac": {"format": "FLAC"},
    "mp3": {"format": "MP3"},
    "ogg": {"format": "OGG"},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "rf64": {"format": "RF64"},
    "rifx": {"format": "WAV", "endian": "BIG"},
    "24-bit": {"format": "WAVEX", "subtype": "PCM_24"},
    "float": {"format": "WAV", "subtype": "FLOAT"},
    "mu-law": {"format": "WAV", "subtype": "ULAW"},
    "sphere": {"format": "NIST"},
}


def tone(count, rate, hertz=440):
    return 0.4 * np.sin(2 * np.pi * hertz / rate * np.arange(count))


def encoded(samples, rate, kind="flac"):
    soundfile.write(file := io.BytesIO(), samples, rate, **KINDS[kind])
    return file.getvalue()


@functools.cache
def sound(kind="flac", count=24_001, rate=24_000, channels=1):
    """A tone, which is half as loud in each further channel."""
    return encoded(tone(count, rate)[:, None] / 2 ** np.arange(channels), rate, kind)
