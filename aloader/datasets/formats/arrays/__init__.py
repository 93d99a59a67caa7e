"""NumPy's files, and flat files of tokens."""
