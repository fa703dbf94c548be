"""Executes a launch on symbols, and decides conditions on the result. It gives no verdict. See docs/analysis.md."""
