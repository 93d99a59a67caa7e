"""Feeds that need the engine's loop, or a thread of their own."""
