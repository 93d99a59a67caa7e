"""The engine: it takes jobs from a feed, has them run, and delivers their batches."""
