"""Where each sample lies in its file: finding that out once, and storing it."""
