"""The parent's side of workers: starting them, sending them jobs and reading their replies."""
