"""Exact resume under Lightning, by a callback that Lightning finds through an entry point.

Lightning comes as two packages with separate classes, so each has a module of its own here. Every
Lightning program in the environment imports one of them, whether or not it uses aloader.
"""
