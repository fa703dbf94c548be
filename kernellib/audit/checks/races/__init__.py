"""No two threads touch one byte, one of them writing, unless both are atomic or something orders them."""

from kernellib.audit.checks.races.check import check

__all__ = ["check"]
