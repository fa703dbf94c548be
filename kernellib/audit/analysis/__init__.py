"""Prove that a launch's addresses are right, or find a thread whose address is wrong. See docs/analysis.md."""

from kernellib.audit.analysis.lanes import accesses, trace
from kernellib.audit.analysis.launch import analyse

__all__ = ["accesses", "analyse", "trace"]
