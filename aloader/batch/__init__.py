"""From samples to a batch, and from a batch to bytes in a buffer."""
