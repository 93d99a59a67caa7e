"""Running a function over a dataset once, and reading what it gave."""
