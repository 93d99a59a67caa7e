"""Plain text, and what JSON and CSV share with it: lines, and samples that are ranges of bytes."""
