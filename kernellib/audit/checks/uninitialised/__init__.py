"""No value that nothing wrote reaches a store, an address or a branch."""

from kernellib.audit.checks.uninitialised.check import check
from kernellib.audit.checks.uninitialised.effects import with_written_bytes

__all__ = ["check", "with_written_bytes"]
