"""Shared memory: segments, the slab pool and leases."""
