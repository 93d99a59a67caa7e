"""Which sample comes when. Arithmetic only: nothing here reads a sample."""
