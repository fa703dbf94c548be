"""One run for the auditor's benchmark: `_child.py audit|cpu|cuda FUNCTION NAME=SIZE...`."""

import json
import resource
import sys
from pathlib import Path
from typing import Any


def _audit(function: str, sizes: list[str]) -> None:
    from kernellib import audit
    from kernellib.audit.api import end_idle_processes

    report = audit.check(f"{Path(__file__).with_name('cases.py')}:{function}", **audit.parse_sizes(sizes))
    end_idle_processes()
    kibibytes = sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(json.dumps(json.loads(report.to_json()) | {"peak_mib": round(kibibytes / 1024)}))


def _run(device: str, function: str, sizes: list[str]) -> None:
    import torch
    from triton.runtime.autotuner import Autotuner

    tune = Autotuner.run

    def first_config_only(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.configs = tuner.configs[:1]
        return tune(tuner, *args, **kwargs)

    Autotuner.run = first_config_only
    from kernellib.bench.auditor import cases

    numbers = {name: int(number) for name, number in (size.split("=") for size in sizes)}
    getattr(cases, function)(**numbers, device=device)
    if device == "cuda":
        torch.cuda.synchronize()


if __name__ == "__main__":
    _, mode, function, *sizes = sys.argv
    if mode == "audit":
        _audit(function, sizes)
    else:
        _run(mode, function, sizes)
