"""Runs one case at several sizes, in one worker and under one time limit."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kernellib.audit.capture.inputs import Inputs
from kernellib.audit.model.devices import DEVICES
from kernellib.audit.model.options import Options
from kernellib.audit.model.ranges.proofs import PartProof, PartRequest
from kernellib.audit.model.runs import SOME_CONFIGS_ONLY, Request, Run
from kernellib.audit.model.verdict import Check
from kernellib.audit.runner.cases import Case
from kernellib.audit.runner.client import Output, Worker, start_worker

# The share of the time limit that one launch may take, so that a hard one leaves time for the rest.
_SHARE_IF_QUICK, SHARE_OTHERWISE = 1 / 20, 1 / 4
# After this share, a search tries only the sizes that it must.
_SHARE_FOR_THOROUGHNESS = 1 / 6
# Once a search has spent this long on autotuned sizes, it audits every configuration only where it must.
_SECONDS_FOR_CONFIGS, _SHARE_FOR_CONFIGS = 30, 1 / 30
# The proof of a whole range gets this share, or these seconds if they are more and fit into the larger share.
_SHARE_FOR_THE_RANGE, _SECONDS_FOR_THE_RANGE, _LARGEST_SHARE_FOR_THE_RANGE = 1 / 20, 30, 1 / 4
# It leaves this share for the runs that confirm what it finds.
_SHARE_KEPT_BACK = 1 / 3
_LONGEST_TIMEOUT = 1e6
_LEFT_OUT_AFTER_A_GAP = "Only the first autotune configuration was audited, since it leaves a gap already."


class Session:
    """The runs of one case, under one time limit."""

    def __init__(self, worker: Worker, options: Options, output: Output | None) -> None:
        self._worker, self.options, self._output = worker, options, output
        self._timeout = min(options.timeout, _LONGEST_TIMEOUT)
        self._seconds_for_configs = max(_SECONDS_FOR_CONFIGS, self._timeout * _SHARE_FOR_CONFIGS)
        self._deadline = time.monotonic() + self._timeout
        self._first_run_ended = self._deadline
        at_least = min(_SECONDS_FOR_THE_RANGE, self._timeout * _LARGEST_SHARE_FOR_THE_RANGE)
        self._seconds_for_the_range = max(at_least, self._timeout * _SHARE_FOR_THE_RANGE)
        self._deadline_for_the_range = self._deadline - self._timeout * _SHARE_KEPT_BACK
        self.hurried = False

    def run(
        self,
        sizes: dict[str, Any],
        quick: bool,
        keep_launches: bool = False,
        also_configs: frozenset[str] | None = None,
    ) -> Run:
        """With `also_configs`, only those autotune configurations and the first are audited."""
        # What the case prints is shown once, and not again at every size.
        output, self._output = self._output, None
        share = _SHARE_IF_QUICK if quick else SHARE_OTHERWISE
        skip, also_configs = self.options.skip, also_configs if self.options.all_configs else None
        request = Request(sizes, quick, self._deadline, self._timeout * share, keep_launches, skip, also_configs)
        start = time.monotonic()
        run = self._worker.run(request, output)
        has_time = self._deadline - time.monotonic() > time.monotonic() - start
        if run.gaps and not run.ending.final and run.ending.lacks_computed_values and has_time:
            run = _better(run, self._simulated(request))
        if also_configs is None:
            self._seconds_for_configs -= time.monotonic() - start
        self._first_run_ended = min(self._first_run_ended, time.monotonic())
        return replace(run, ending=self.options.advice.added_to(run.ending))

    def _simulated(self, request: Request) -> Run:
        """Most such runs can only find a fault, so the other configurations wait until the first leaves no gap."""
        request = replace(request, simulates=True, seconds_per_launch=self._timeout * _SHARE_IF_QUICK)
        if not self.options.all_configs or request.also_configs is not None:
            return self._worker.run(request, None)
        run = self._worker.run(replace(request, also_configs=frozenset()), None)
        if run.left_out_configs and not run.gaps:
            return self._worker.run(request, None)
        # With the usual note, a search would ask for this size again and again.
        notes = tuple(_LEFT_OUT_AFTER_A_GAP if it == SOME_CONFIGS_ONLY else it for it in run.ending.notes)
        return replace(run, ending=replace(run.ending, notes=notes))

    def prove_part(self, sizes: dict[str, Any], name: str, searched: range, skip: tuple[Check, ...]) -> PartProof:
        start = time.monotonic()
        deadline = min(start + self._seconds_for_the_range, self._deadline_for_the_range)
        request = PartRequest(sizes, name, searched, deadline, self._timeout * _SHARE_IF_QUICK, skip)
        proof = self._worker.prove_part(request)
        self._seconds_for_the_range -= time.monotonic() - start
        return proof

    @contextlib.contextmanager
    def in_no_hurry(self) -> Iterator[None]:
        """The time spent here is not taken from the share in which a search tries optional sizes."""
        start = time.monotonic()
        yield
        self._first_run_ended += time.monotonic() - start

    def has_time_for_the_range(self) -> bool:
        return self._seconds_for_the_range > 0 and time.monotonic() < self._deadline_for_the_range

    def inputs(self) -> Inputs:
        return self._worker.inputs()

    def has_time_for_configs(self) -> bool:
        return self._seconds_for_configs > 0 and not self.should_hurry()

    def should_hurry(self) -> bool:
        """Start-up does not count, so that a library that is slow to import is searched as well as any."""
        self.hurried = time.monotonic() - self._first_run_ended > self._timeout * _SHARE_FOR_THOROUGHNESS
        return self.hurried


def _better(plain: Run, simulated: Run) -> Run:
    """A sample may fail the case's own assertions, and is then no reason to think less of the first run."""
    if simulated.ending.final and not simulated.faulty_kernels > plain.faulty_kernels:
        return replace(
            plain, ending=replace(plain.ending, gaps=(*plain.ending.gaps, *simulated.ending.gaps), final=True)
        )
    if simulated.outcome == "raised" or not simulated.faulty_kernels >= plain.faulty_kernels:
        return plain
    found_more = simulated.faulty_kernels > plain.faulty_kernels or len(simulated.launches) > len(plain.launches)
    return simulated if found_more or len(simulated.gaps) < len(plain.gaps) else plain


@contextlib.contextmanager
def open_session(
    case: Case,
    options: Options,
    output: Output | None = None,
    stop: threading.Event | None = None,
    record_inputs: bool = False,
) -> Iterator[Session]:
    with start_worker(case, DEVICES[options.arch], options.all_configs, stop, record_inputs) as worker:
        yield Session(worker, options, output)
