"""The launches of some cases, compiled exactly as for a GPU, with no time spent on proofs."""

import json
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernellib.audit.model import cells
from kernellib.audit.model.devices import DEVICES
from kernellib.audit.model.options import Options
from kernellib.audit.model.runs import Request, Run
from kernellib.audit.runner.cases import Function, find_case
from kernellib.audit.runner.client import start_worker


def compile_cases(cases: Sequence[Function], options: Options, sizes: dict[str, Any]) -> list[Run]:
    """One run for each case, up to the first that raises. They share a worker, and so its imports."""
    deadline, runs = time.monotonic() + options.timeout, []
    with (
        tempfile.NamedTemporaryFile("r") as sources,
        start_worker(
            find_case(_OneOf(cases, sizes, Path(sources.name)), {})[0], DEVICES[options.arch], False
        ) as worker,
    ):
        for number in range(len(cases)):
            runs.append(worker.run(Request({"number": number}, True, deadline, 0.0, keep_launches=True), None))
            if runs[-1].ending.error is not None or runs[-1].ending.final:
                break
        for file, lines in json.loads(sources.read() or "{}").items():
            cells.remember(file, lines)
    return runs


@dataclass(frozen=True)
class _OneOf:
    cases: Sequence[Function]
    sizes: dict[str, Any]
    # Receives the source that exists only in the worker's memory, such as C++ that was given as text.
    sources: Path

    def __call__(self, number: int) -> None:
        from kernellib.audit.capture.compilers import triton_driver

        # An audit gives up one of LLVM's passes for the sake of line numbers, and that changes the instructions.
        triton_driver.LLVM_FLAGS.clear()
        self.cases[number](**self.sizes)
        self.sources.write_text(json.dumps(cells.sources_in_memory()))
