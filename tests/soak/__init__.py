"""A long, seeded run of every kind of source under faults: ``python -m tests.soak --help``."""
