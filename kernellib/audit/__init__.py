"""The address auditor: finds the line and the size at which a kernel first touches the wrong address, without a GPU."""

from kernellib.audit.auditing import check, launches
from kernellib.audit.errors import CaseError, UsageError
from kernellib.audit.findings import Finding, LaneTrace
from kernellib.audit.native import cuda_kernel, ptx_kernel
from kernellib.audit.report import Report
from kernellib.audit.sizes import parse_sizes
from kernellib.audit.tracing import trace

__all__ = [
    "CaseError",
    "Finding",
    "LaneTrace",
    "Report",
    "UsageError",
    "check",
    "cuda_kernel",
    "launches",
    "parse_sizes",
    "ptx_kernel",
    "trace",
]
