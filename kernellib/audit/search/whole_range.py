"""Proves a range part by part, so that a verdict holds for the sizes that were not tried too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernellib.audit.analysis.proof.covering import largest_outside
from kernellib.audit.model.findings import Gap
from kernellib.audit.model.ranges.parts import Part
from kernellib.audit.model.ranges.proofs import OUT_OF_TIME_FOR_THE_RANGE, PartProof, RangeProof
from kernellib.audit.model.runs import Run
from kernellib.audit.model.verdict import CHECKS, OF_ADDRESSES, Check
from kernellib.audit.runner.session import Session

# A block size that doubles with the size gives some 30 parts, and Triton's alignment splits each in two.
_MOST_PARTS = 128
_PARTS_TO_JUDGE_BY = 4
# Wrappers treat the smallest sizes specially. Among this many, one that is in no part gets an ordinary run.
_SMALL_SIZES = 100
# A wrapper may know a few models' widths. Beyond that, it is likely to need every size as a plain number.
_MOST_OTHER_SINGLE_SIZES = 4


class WholeRange:
    """`runs` are the ordinary runs so far, to which `run_at` adds. Parts that are proved serve every later call."""

    def __init__(
        self, session: Session, sizes: dict[str, Any], name: str, runs: Mapping[int, Run], run_at: Callable[[int], Run]
    ) -> None:
        self._session, self._sizes, self._name, self._runs, self._run_at = session, sizes, name, runs, run_at
        self._asked = frozenset(CHECKS) - set(session.options.skip)
        self._proofs: list[PartProof] = []
        # Each proved part, by the size at which its run was made.
        self._parts: dict[int, Part] = {}
        # The larger sizes that the host code treats as it does no other.
        self._alone: set[int] = set()
        # Why the attempt on each range has ended, since a second attempt would end in the same way.
        self._gaps: dict[range, Gap] = {}

    def prove(self, searched: range) -> RangeProof | None:
        """None if a fault has turned up among these sizes, so that the search must go on below it."""
        if all(map(self._is_settled, searched)):
            return RangeProof()
        if searched in self._gaps:
            return RangeProof(gap=self._gaps[searched])
        singles: list[Part] = []
        while (checks := self._checks_left(searched)) and checks >= self._asked.intersection(OF_ADDRESSES):
            try:
                size = largest_outside(searched, [*(it.part for it in self._proofs if it.part), *singles])
            except TimeoutError:
                return RangeProof(gap=Gap("", "", 0, "the host code divides the range in too intricate a way"))
            if size is None:
                return self._result(searched, checks)
            if self._is_settled(size) and (size in searched[:_SMALL_SIZES] or size in self._alone):
                singles.append(Part(range(size, size + 1)))
                continue
            gap = self._cover(searched, size, checks)
            if any(run.faulty_kernels for tried, run in self._runs.items() if tried in searched):
                return None
            if gap is not None:
                # An ordinary run may yet settle a small size, and a second attempt would then get past it.
                self._gaps |= {} if size in searched[:_SMALL_SIZES] and not self._is_settled(size) else {searched: gap}
                return RangeProof(gap=gap)
        return RangeProof()

    def sizes_of_untried_parts(self) -> list[int]:
        """One size of each proved part that has had no ordinary run."""
        return [size for size, part in self._parts.items() if not any(tried in part for tried in self._runs)]

    def _is_settled(self, size: int) -> bool:
        return size in self._runs and not self._runs[size].left_out_configs

    def _checks_left(self, searched: range) -> frozenset[Check]:
        """Those that hold at every size tried and in every part. A size that launches nothing breaks none."""
        runs = [run for size, run in self._runs.items() if size in searched]
        statuses = [run.checks for run in [run for run in runs if run.outcome != "no launch"] or runs]
        at_every_size = frozenset(check for check in self._asked if all(it[check] == "proved" for it in statuses))
        return at_every_size.intersection(*(proof.proved for proof in self._proofs))

    def _cover(self, searched: range, size: int, checks: frozenset[Check]) -> Gap | None:
        """Proves the size with its part or alone, or else says why the attempt must end."""
        if self._has_too_many_parts(searched, size):
            return Gap("", "", 0, f"the host code divides the range into more than {_MOST_PARTS} parts")
        if not self._session.has_time_for_the_range():
            return OUT_OF_TIME_FOR_THE_RANGE
        skip = tuple(check for check in CHECKS if check not in checks)
        proof = self._session.prove_part(self._sizes | {self._name: size}, self._name, searched, skip)
        # The host code may take a way at this size that it takes at none of those tried.
        if proof.gap is not None and self._session.has_time_for_the_range() and self._run_at(size).faulty_kernels:
            return None
        if proof.suspect is not None and proof.suspect in searched and self._run_at(proof.suspect).faulty_kernels:
            return None
        if proof.part is not None:
            self._proofs.append(proof)
            self._parts[size] = proof.part
            return None
        if proof.suspect is not None:
            return Gap("", "", 0, f"a counterexample at {self._name}={proof.suspect:,} is no fault in an ordinary run")
        if proof.is_for_one_size and (size in searched[:_SMALL_SIZES] or len(self._alone) < _MOST_OTHER_SINGLE_SIZES):
            self._alone |= {size} - set(searched[:_SMALL_SIZES])
            return None
        return proof.gap

    def _has_too_many_parts(self, searched: range, size: int) -> bool:
        """Parts are proved from the top down, so the latest ones tell how many the rest would take."""
        spans = [proof.part.sizes[-1] - proof.part.sizes[0] for proof in self._proofs if proof.part]
        latest = spans[-_PARTS_TO_JUDGE_BY:]
        is_slow = len(latest) == _PARTS_TO_JUDGE_BY and max(latest) * _MOST_PARTS < size - searched[0]
        return is_slow or len(spans) >= _MOST_PARTS

    def _result(self, searched: range, checks: frozenset[Check]) -> RangeProof:
        runs = {size: run for size, run in self._runs.items() if size in searched}
        if (gap := _disagreement(self._proofs, runs, self._name)) is not None:
            return RangeProof(gap=gap)
        gap = next((proof.gap for proof in self._proofs if proof.gap), None)
        return RangeProof(tuple(it for it in CHECKS if it in checks), checks == self._asked, len(self._proofs), gap)


def _disagreement(proofs: Sequence[PartProof], runs: Mapping[int, Run], name: str) -> Gap | None:
    """A part's proof counts only if it predicts the ordinary runs in it, and assumes nothing that no report lists."""
    listed = {(it.kernel, it.file, it.line) for run in runs.values() for it in run.assumptions}
    for proof in proofs:
        for it in proof.assumptions:
            if (it.kernel, it.file, it.line) not in listed:
                return Gap(it.kernel, it.file, it.line, f"it would need one more assumption: {it.statement}")
        for size in (size for size in runs if proof.part is not None and size in proof.part):
            if runs[size].outcome == "no launch":
                return Gap("", "", 0, f"it launches nothing at {name}={size:,}, which is not as predicted")
            for launch in runs[size].launches:
                if not any(it.predicts(launch.fingerprint, size) for it in proof.fingerprints):
                    reason = (
                        f"its launch at {name}={size:,} is not as predicted, perhaps due to state from earlier calls"
                    )
                    return Gap(launch.result.kernel, "", 0, reason)
    return None
