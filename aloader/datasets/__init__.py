"""Datasets over files. They are plain indexed datasets that any loader could use."""
