"""Replaces timing in Triton's autotuner: the first configuration that compiles wins."""

import math
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from triton.runtime.autotuner import Autotuner

from kernellib.audit.capture import memory, recording
from kernellib.audit.capture.launching import Effects


@dataclass(frozen=True)
class Trial:
    """How the launcher should treat the launches that the autotuner is making."""

    config: str | None = None
    compile_only: bool = False
    # Every candidate must see the tensors as they were, so their writes wait here until the last has been launched.
    deferred_writes: list[Effects] | None = None


_trial: ContextVar[Trial | None] = ContextVar("trial", default=None)


def trial() -> Trial:
    return _trial.get() or Trial()


def install() -> None:
    real_run, real_bench = Autotuner.run, Autotuner._bench

    def bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> list[float]:
        run, outer = recording.current(), trial()
        if outer.config is not None and not run.all_configs:
            run.note("Only the first autotune configuration was audited; --all-configs audits them all.")
            return [math.inf] * 3
        # The winner is launched afterwards in any case, so here it need only compile.
        _trial.set(replace(outer, config=str(config), compile_only=outer.config is None))
        times = real_bench(tuner, *args, config=config, **kwargs)
        _trial.set(replace(outer, config=str(config)) if outer.config is None and times[0] < math.inf else outer)
        return times

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        # A remembered choice would hide the other configurations at the next size.
        tuner.cache.clear()
        tuner.cache_results, tuner.do_bench = False, _call_once
        deferred: list[Effects] = []
        token = _trial.set(Trial(deferred_writes=deferred))
        try:
            return real_run(tuner, *args, **kwargs)
        finally:
            _trial.reset(token)
            with memory.undisguised():
                for tensors, writes in deferred:
                    memory.apply_writes(tensors, writes)

    Autotuner.run, Autotuner._bench = run, bench


def _call_once(kernel_call: Any, quantiles: Sequence[float]) -> list[float]:
    kernel_call()
    return [1.0] * len(quantiles)
