"""Upstream bugs as runnable cases, faulty and fixed, for the notebooks and the tests."""
