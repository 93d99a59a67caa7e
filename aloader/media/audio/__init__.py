"""From an audio file's bytes to its samples, or to their number."""
