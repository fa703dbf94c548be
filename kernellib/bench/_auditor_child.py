"""One cold measurement for the auditor's benchmark: `python -m ... audit|interpret FUNCTION SIZE...` prints JSON."""

import json
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Any

from kernellib import audit

# What the auditor is allowed for a whole search.
INTERPRETER_SECONDS = 30


def _audit(function: str, sizes: dict[str, Any]) -> dict[str, Any]:
    report = audit.check(f"{Path(__file__).with_name('auditor_cases.py')}:{function}", **sizes)
    kibibytes = sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return json.loads(report.to_json()) | {"peak_mib": round(kibibytes / 1024)}


def _interpret(function: str, sizes: dict[str, Any]) -> dict[str, Any]:
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import interpreter_builder

    from kernellib.bench import auditor_cases

    def progress() -> dict[str, Any]:
        return {"programs_run": interpreter_builder.grid_idx[0], "programs": interpreter_builder.grid_dim[0]}

    def give_up(*_: object) -> None:
        print(json.dumps(progress() | {"finished": False}), flush=True)
        os._exit(0)

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(INTERPRETER_SECONDS)
    getattr(auditor_cases, function)(**sizes, device="cpu")
    return progress() | {"finished": True}


if __name__ == "__main__":
    measure = {"audit": _audit, "interpret": _interpret}[sys.argv[1]]
    print(json.dumps(measure(sys.argv[2], audit.parse_sizes(sys.argv[3:]))))
