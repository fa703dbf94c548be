"""GPU kernels for LLM inference that are safe at any size, and an auditor for anyone's."""

from kernellib.ops._modes import backend, checked

__all__ = ["backend", "checked"]
