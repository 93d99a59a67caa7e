"""``DataLoader``, which takes the place of torch's. Importing any module here imports torch."""
