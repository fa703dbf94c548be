"""Starts all the engines together, lets the checks run, and then times one engine at a time."""

import json
import signal
import statistics
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kernellib._files import cache_folder, write_whole
from kernellib._machine import machine
from kernellib.bench.engines.children import Child, ChildError
from kernellib.bench.engines.setups import SETUPS, Setup

# Where the host bounds a step, rounds differ by tens of percent. All of them together must fit a request's `ROOM`.
ROUNDS, STEPS = 36, 10
# Checks that are still running this long before the time limit are paused, so that the timings have the GPU alone.
SECONDS_FOR_TIMING = 300
SIDES = ("vllm", "plugin")


class Results:
    """Saved after every change, so that a run that is cut short keeps what it has."""

    def __init__(self, file: Path, kernels: str) -> None:
        self._file, self._lock, self._began = file, threading.Lock(), time.monotonic()
        parts: dict[str, Any] = {part: {} for part in ("starts", "checks", "timings", "profiles", "sites", "errors")}
        self.data: dict[str, Any] = machine([]) | {"kernels": kernels} | parts

    def put(self, part: str, name: str, value: Any) -> None:
        with self._lock:
            self.data[part][name] = value
            write_whole(self._file, json.dumps(self.data, indent=1) + "\n")
        detail = f"\n{value}" if part == "errors" else ""
        print(f"{time.monotonic() - self._began:4.0f} s  {part}: {name}{detail}", file=sys.stderr, flush=True)

    def attempt(self, name: str, work: Callable[..., object], *arguments: object) -> bool:
        try:
            work(self, name, *arguments)
        except Exception as error:
            self.put("errors", name, str(error) if isinstance(error, ChildError) else traceback.format_exc())
            return False
        return True


def run(
    names: Sequence[str] = tuple(SETUPS), kernels: str = "all", seconds: float = 1800, folder: Path | None = None
) -> dict[str, Any]:
    """All the setups together need about 125 GB of GPU memory. On a smaller card, name a few at a time.

    Args:
        kernels: the value of KERNELLIB_KERNELS for the engines that have the plugin.
        seconds: a setup that has not finished by then is recorded under `errors`, as is one that fails.
        folder: gets each engine's log, and the results so far as `engines.json`.
    """
    if unknown := [name for name in names if name not in SETUPS]:
        raise ValueError(f"there is no setup {unknown[0]!r}; choose from {', '.join(SETUPS)}")
    folder = folder or cache_folder("engines")
    folder.mkdir(parents=True, exist_ok=True)
    print(f"The engines' logs and the results so far are in {folder}.", file=sys.stderr)
    results, deadline = Results(folder / "engines.json", kernels), time.monotonic() + seconds
    with ThreadPoolExecutor(len(SETUPS)) as threads, ExitStack() as stack:

        def launch(name: str, side: str) -> Child:
            child = Child(SETUPS[name], folder / f"{name}-{side}.log", kernels if side == "plugin" else "", deadline)
            stack.callback(child.stop)
            return child

        pairs = {name: [launch(name, side) for side in SIDES] for name in names if SETUPS[name].contexts}
        checked = {name: launch(name, "plugin") for name in names if SETUPS[name].sites}
        checks = [threads.submit(results.attempt, name, _check, child) for name, child in checked.items()]
        starts = {name: threads.submit(results.attempt, name, _start, pair) for name, pair in pairs.items()}
        everyone = [*checked.values(), *(child for pair in pairs.values() for child in pair)]
        wait([*checks, *starts.values()], max(deadline - SECONDS_FOR_TIMING - time.monotonic(), 0))
        for name in sorted(pairs, key=lambda name: not starts[name].done()):
            if starts[name].result():
                others = [child for child in everyone if child not in pairs[name]]
                for child in others:
                    child.signal(signal.SIGSTOP)
                results.attempt(name, _time, pairs[name])
                for child in others:
                    child.signal(signal.SIGCONT)
            for child in pairs[name]:
                child.stop()
        wait(checks)
    return results.data


def _start(results: Results, name: str, children: Sequence[Child]) -> None:
    for child in children:
        started = child.receive()
    results.put("starts", name, started)


def _check(results: Results, name: str, child: Child) -> None:
    try:
        _start(results, name, [child])
        check = _describe(SETUPS[name]) | child.call("check")
        results.put("checks", name, check | {"kernels": []})
        results.put("checks", name, check | {"kernels": child.call("profile")})
    finally:
        child.signal(signal.SIGKILL)


def _time(results: Results, name: str, pair: Sequence[Child]) -> None:
    """The two engines take turns, and go first in turn, so that a drift of the clocks meets both alike."""
    setup, turns = SETUPS[name], list(zip(SIDES, pair, strict=True))

    def fill(batch: int) -> dict[str, Any]:
        for child in pair:
            child.send("fill", batch, setup.contexts[batch])
        for child in pair:
            child.receive()
        return _describe(setup) | {"batch": batch, "context": setup.contexts[batch]}

    for batch in sorted(setup.contexts):
        case = fill(batch)
        by_side: dict[str, list[float]] = {side: [] for side in SIDES}
        for number in range(ROUNDS):
            for side, child in reversed(turns) if number % 2 else turns:
                by_side[side].append(round(child.call("time", STEPS), 1))
        medians = {side: statistics.median(each) for side, each in by_side.items()}
        results.put("timings", f"{name}-{batch}", case | {"tokens_per_second": medians, "rounds": by_side})
    results.put("sites", name, pair[1].call("report"))
    if not any(site["calls"] for site in results.data["sites"][name].values()):
        raise ChildError("vLLM never called the plugin; install kernellib, so that vLLM finds its entry point")
    # The profiler slows a process's later launches, so it comes last. The largest batch is still running.
    for batch in (max(setup.contexts), min(setup.contexts)) if setup.graphs else ():
        case = case if case["batch"] == batch else fill(batch)
        kernels = {side: child.call("profile") for side, child in turns}
        results.put("profiles", f"{name}-{batch}", case | {"kernels": kernels})


def _describe(setup: Setup) -> dict[str, Any]:
    return {"model": setup.model, "layers": setup.config["num_hidden_layers"], "mode": setup.mode}
