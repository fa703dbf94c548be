"""Runs unchanged GPU code without a GPU, and turns its kernel launches into records.

Every use of another project's internals lives here. The mocks cannot be removed, so only the worker installs them.
"""
