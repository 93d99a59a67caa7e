"""Datasets with a file for each sample, labelled by folder or by a table."""
