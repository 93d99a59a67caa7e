"""Folders with an audio file for each sample."""
