"""The PTX front end: text to instructions, blocks, loops and slices. It knows nothing of any one launch."""

from kernellib.audit.ptx.parser import parse
from kernellib.audit.ptx.syntax import PtxError

__all__ = ["PtxError", "parse"]
