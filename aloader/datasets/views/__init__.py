"""Datasets that are made from other datasets. They are cheap, picklable and immutable."""
