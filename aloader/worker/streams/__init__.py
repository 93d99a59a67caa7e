"""Reading ``Shards`` and torch's ``IterableDataset``, in lanes."""
