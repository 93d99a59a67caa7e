"""What a source holds: which of its files are data, and of which split."""
