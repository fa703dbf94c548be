"""Runs vLLM with and without the plugin: compares every call in verify mode, and times and profiles decode steps."""

from kernellib.bench.engines.measuring import run
from kernellib.bench.engines.tables import show

__all__ = ["run", "show"]
