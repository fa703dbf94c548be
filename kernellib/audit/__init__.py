"""The address auditor: finds the line and the size at which a kernel first touches the wrong address, without a GPU."""

from kernellib.audit.api import (
    CaseError,
    Finding,
    LaneTrace,
    Report,
    UsageError,
    check,
    cuda_kernel,
    declare_operator,
    launches,
    parse_sizes,
    ptx_kernel,
    trace,
)

__all__ = [
    "CaseError",
    "Finding",
    "LaneTrace",
    "Report",
    "UsageError",
    "check",
    "cuda_kernel",
    "declare_operator",
    "launches",
    "parse_sizes",
    "ptx_kernel",
    "trace",
]
