"""What JSON Lines and CSV share: lines of text, and samples that are ranges of them."""
