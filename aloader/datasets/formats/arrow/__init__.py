"""Arrow's stream and file formats."""
