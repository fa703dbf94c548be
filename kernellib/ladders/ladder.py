"""What a speed ladder is, and how its rungs are checked, timed and shown."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor

import kernellib
from kernellib import stepping, stored
from kernellib._machine import machine
from kernellib.bench import timing
from kernellib.bench.results import WrongResultError
from kernellib.viz.figures import ladders as views
from kernellib.viz.fragments import Fragment
from kernellib.viz.style import Picture

Inputs = TypeVar("Inputs")
# The tensors that a rung returns or updates in place.
Results = Sequence[Tensor]
Times = Mapping[str, Any]


@dataclass(frozen=True)
class Rung(Generic[Inputs]):
    """One way to compute the result, which differs from the rung below by one idea.

    `run` launches the kernels and must not wait for the device, since it is timed in a CUDA graph. The source of the
    kernels and functions in `code` is shown as a diff from the rung below.
    """

    name: str
    idea: str
    run: Callable[[Inputs], Results]
    code: Sequence[Any]
    # CuTe DSL has no interpreter.
    needs_gpu: bool = False

    @property
    def source(self) -> str:
        # A Triton kernel keeps its Python function in `fn`.
        return "\n\n".join(inspect.getsource(getattr(each, "fn", each)) for each in self.code)


@dataclass(frozen=True)
class Ladder(Generic[Inputs]):
    """The rungs of one family, on one problem.

    `make(device, small)` draws the inputs from torch's generator. They have the timed size, which `problem` describes,
    or with `small` a size that the interpreter runs in a second. `traffic` gives the bytes that must move, under
    labels that say why. `error` gets untouched inputs and a rung's results, and says how wrong those are.
    """

    family: str
    problem: str
    make: Callable[[str, bool], Inputs]
    traffic: Callable[[Inputs], Mapping[str, int]]
    error: Callable[[Inputs, Results], float]
    tolerance: float
    rungs: Sequence[Rung[Inputs]]
    error_name: str = "relative error"

    def check(self, rung: Rung[Inputs], device: str, small: bool = True) -> float:
        """Run a rung, in the interpreter if the device is the CPU. Returns its error, which is within the tolerance."""
        inputs, untouched = self._draw(device, small), self._draw(device, small)
        with stepping.interpreted() if device == "cpu" else nullcontext():
            results = rung.run(inputs)
        error = self.error(untouched, results)
        if not error <= self.tolerance:
            raise WrongResultError(
                f"the rung {rung.name!r} has a {self.error_name} of {error:.2g}; the limit is {self.tolerance:g}"
            )
        return error

    def measure(self) -> dict[str, Any]:
        """Check and time every rung on the GPU, at the full size."""
        first = self._draw("cuda", small=False)
        traffic = dict(self.traffic(first))
        rotation = [first, *(self.make("cuda", False) for _ in range(timing.rotation_sets(sum(traffic.values())) - 1))]
        rungs = [
            {
                "name": rung.name,
                "error": self.check(rung, "cuda", small=False),
                "us": round(timing.device_us([partial(rung.run, inputs) for inputs in rotation]), 2),
            }
            for rung in self.rungs
        ]
        bytes_per_us = timing.copy_bytes_per_us()
        return {
            **machine(["cutlass"]),
            "problem": self.problem,
            "bytes": traffic,
            "copy_tb_per_s": round(bytes_per_us / 1e6, 3),
            "floor_us": round(sum(traffic.values()) / bytes_per_us, 2),
            "rungs": rungs,
        }

    def climb(self, device: str) -> "Climb[Inputs]":
        """For a notebook: the times are measured now on a GPU, and are otherwise the stored ones."""
        return Climb(self, device, self.measure() if device == "cuda" else stored.load(f"{self.family}_ladder"))

    def _draw(self, device: str, small: bool) -> Inputs:
        with torch.random.fork_rng(devices=[] if device == "cpu" else [torch.cuda.current_device()]):
            torch.manual_seed(0)
            return self.make(device, small)


@dataclass(frozen=True, repr=False)
class Climb(Generic[Inputs]):
    """A ladder with its times, as a notebook shows it."""

    ladder: Ladder[Inputs]
    device: str
    times: Times

    def floor(self) -> Fragment:
        """The bytes that must move, and the least time in which the card can move them."""
        return views.floor_table(self.times)

    def rung(self, number: int) -> Fragment:
        """The idea, the diff, the check and the time of one rung. The first is number 1."""
        rungs = self.ladder.rungs
        if not 1 <= number <= len(rungs):
            raise ValueError(f"there is no rung {number}; this ladder has rungs 1 to {len(rungs)}")
        rung, measured = rungs[number - 1], self.times["rungs"][number - 1]
        errors = {f"at the timed size, on an {self.times['device']}": measured["error"]}
        if self.device == "cpu" and not rung.needs_gpu:
            errors["at a small size, in the interpreter just now"] = self.ladder.check(rung, "cpu")
        return views.rung_card(
            self.times,
            number,
            idea=rung.idea,
            before=rungs[number - 2].source if number > 1 else "",
            after=rung.source,
            error_name=self.ladder.error_name,
            errors=errors,
            tolerance=self.ladder.tolerance,
            live=self.device == "cuda",
        )

    def draw(self) -> Picture:
        return views.draw_ladder(self.times)


def show(times: Times) -> None:
    numbers = (Column(heading, justify="right") for heading in ("microseconds", "times the floor"))
    table = Table("rung", *numbers, title=f"{times['problem']}, on {times['device']}", box=None)
    for rung in times["rungs"]:
        table.add_row(rung["name"], f"{rung['us']:,.1f}", f"{rung['us'] / times['floor_us']:,.2f}")
    Console().print(table)


def against_reference(shipped: Callable[[Inputs], Results]) -> Callable[[Inputs, Results], float]:
    """The usual `error`: the largest relative distance from what `shipped` gives under the reference back end."""

    def error(inputs: Inputs, results: Results) -> float:
        with kernellib.backend("reference"):
            expected = shipped(inputs)
        distances = [
            float((result.float() - reference.float()).norm() / reference.float().norm())
            for result, reference in zip(results, expected, strict=True)
        ]
        return math.nan if any(map(math.isnan, distances)) else max(distances)

    return error
