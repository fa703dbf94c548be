"""Runs Python under NVIDIA's compute-sanitizer."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

PROGRAM = "compute-sanitizer"
# Without this, cuda-bindings' probes for newer driver functions count as errors. It also hides a refused launch.
IGNORE_API_ERRORS = ("--report-api-errors", "no")


def run(
    arguments: Sequence[str | Path], options: Sequence[str], seconds: float, **variables: str
) -> subprocess.CompletedProcess[str]:
    """`arguments` are Python's, and `options` the sanitizer's. The exit status is 124 if the time ran out."""
    # `timeout` signals the whole process group, so Python ends together with the sanitizer.
    command = ["timeout", "--kill-after=2", f"{seconds:.0f}", PROGRAM, *options, sys.executable, *map(str, arguments)]
    # torch's caching allocator would put a tensor inside a larger block, where an overrun goes unseen.
    environment = os.environ | variables | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
