"""Gets the best verdict that the analysis can give on each launch of one run."""

import time
from dataclasses import replace

from kernellib.audit.capture import recording
from kernellib.audit.capture.recording import Captured
from kernellib.audit.checks.run import analyse
from kernellib.audit.model.derivations import draws_in
from kernellib.audit.model.findings import Finding, LaunchResult, Write
from kernellib.audit.model.records import Launch
from kernellib.audit.model.runs import Request
from kernellib.audit.model.written import Written
from kernellib.audit.ptx import PtxError
from kernellib.audit.runner.known_results import KnownResults, key_of

# The analysis looks at the clock only now and then, and its answer must still reach the caller.
_MARGIN_SECONDS = 1.0
_ONLY_A_SAMPLE = (
    "One sample of the random integers is clean, but what was computed from them, as by a sort, has only a bound. "
    "For a proof, give exact values with torch.tensor, or size the tensors for the largest that they can be."
)

# These serve every later run too. An undecided launch may have run out of time, so it is tried again in the next run.
_decided = KnownResults()


class Judge:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._undecided = KnownResults()

    def judge(self, captured: Captured) -> tuple[LaunchResult, Launch]:
        """The result, and the record that it was found on."""
        result = _with_inputs(self._analyse(captured.launch), captured.launch)
        if captured.cautious is not None and any(map(_repeats_a_value, result.findings)):
            return self.judge(captured.cautious())
        # Ranges settle most launches, and sooner than the relations between tensors would.
        if result.verdict == "undecided" and (derived := captured.derived()) is not None:
            related = _with_inputs(self._analyse(derived), derived)
            if related.faults and not _has_free_draws(derived):
                # Its witness may not fit what Python has read, as that of the sample does.
                return self._fault_in_the_sample(captured, related) or (related, derived)
            if related.verdict != "undecided":
                return related, derived
        if result.verdict == "undecided" and captured.sampled is not None:
            if (found := self._fault_in_the_sample(captured, result)) is not None:
                return found
            if self._analyse(captured.sampled).verdict == "clean":
                recording.current().note(_ONLY_A_SAMPLE)
        return result, captured.launch

    def _fault_in_the_sample(self, captured: Captured, general: LaunchResult) -> tuple[LaunchResult, Launch] | None:
        """A sample proves nothing, but a fault in it is real."""
        if captured.sampled is None or not (found := self._analyse(captured.sampled)).faults:
            return None
        return replace(found, writes=general.writes, proved=found.proved & general.proved), captured.sampled

    def _analyse(self, launch: Launch) -> LaunchResult:
        request = self._request
        key = key_of(launch, request.quick, request.skip)
        if known := _decided.get(key, launch) or self._undecided.get(key, launch):
            return known
        deadline = min(request.deadline - _MARGIN_SECONDS, time.monotonic() + request.seconds_per_launch)
        try:
            result = analyse(launch, deadline, quick=request.quick, skip=request.skip)
        except PtxError as error:
            # The case may catch this, as it might catch ptxas's error on a GPU.
            recording.current().gap(f"The PTX of {launch.kernel} is malformed: {error}", launch.site)
            raise
        (self._undecided if result.verdict == "undecided" else _decided).add(key, launch, result)
        return result


def _has_free_draws(launch: Launch) -> bool:
    derivations = (it.storage.derivation for it in launch.tensors if it.storage.derivation)
    return all(draw.attained for draw in draws_in(derivations))


def _with_inputs(result: LaunchResult, launch: Launch) -> LaunchResult:
    """A launch that was not followed to its end may have been the first to read any `torch.empty` that it was given."""
    if result.verdict == "clean":
        return result
    unused = dict.fromkeys(it.storage.address for it in launch.tensors if it.storage.written == Written())
    listed = {write.storage_address for write in result.writes}
    return replace(result, writes=(*result.writes, *(Write(it, only_reads=True) for it in unused if it not in listed)))


def _repeats_a_value(finding: Finding) -> bool:
    loaded = {(it.tensor, it.element, it.value) for it in finding.witness.loaded} if finding.witness else set()
    return finding.severity == "fault" and len({value for _, _, value in loaded}) < len(loaded)
