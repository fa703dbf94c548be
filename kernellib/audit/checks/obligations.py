"""Puts the checks' conditions to the solver, and collects the faults and what stays unproved."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from kernellib.audit.analysis.execution.results import LoopBound, MemoryAccess
from kernellib.audit.analysis.explain.explainer import Explainer, gap, name_of, why_unproved
from kernellib.audit.analysis.explain.sites import Site, site_of
from kernellib.audit.analysis.proof.replay import Replay
from kernellib.audit.analysis.proof.solver import Answer, is_unbounded
from kernellib.audit.analysis.symbolic.expression import WRAP, Expr
from kernellib.audit.checks.narrowing import with_fields_extracted
from kernellib.audit.checks.simplifying import SimplifiedAccess
from kernellib.audit.checks.subject import View
from kernellib.audit.model.findings import Assumption, Finding, Gap
from kernellib.audit.model.verdict import Check
from kernellib.audit.ptx.syntax import Instruction


@dataclass
class Obligation:
    """A condition that must be refuted, since an access is wrong wherever it holds."""

    condition: Expr
    # Completes the sentence "The load from x may ...", for when there is neither a proof nor a counterexample.
    trouble: str
    # Turns a counterexample into the fault to report.
    explain: Callable[[Explainer, MemoryAccess, Replay], Finding]
    refuted: bool = False


@dataclass(frozen=True)
class Checks:
    """The checks of an execution, by what they are given. Each group runs in the order in which it is listed."""

    of_each_access: Mapping[Check, Callable[[SimplifiedAccess], Iterable[Obligation]]]
    of_each_loop: Sequence[Callable[["Prover", LoopBound], None]]
    of_the_whole: Sequence[Callable[["Prover"], bool]]


@dataclass
class Evidence:
    faults: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    faulty_sites: set[Site] = field(default_factory=set)
    # A check is listed once it has refuted its conditions for every access.
    proved: set[Check] = field(default_factory=set)
    # Whether some fault is certain, but not the address that its report shows.
    vague: bool = False


class Prover:
    def __init__(self, checks: Checks, view: View, *, stop_at_fault: bool) -> None:
        self.checks, self._launch, self._stop_at_fault = checks, view.launch, stop_at_fault
        self.execution, self.solver = view.execution, view.solver
        self.explainer, self.simplifier = view.explainer, view.simplifier
        self.evidence = Evidence()
        self._unproved_sites: set[Site] = set()
        self._proofs: set[tuple[MemoryAccess, Check]] = set()
        self._last_of_site = {site_of(access, view.launch): access for access in view.execution.accesses}

    def run(self) -> Evidence:
        """Every access gets a quick check before any gets a thorough one, so that no hard proof delays a fault."""
        accesses, evidence = self.execution.accesses, self.evidence
        unsettled = accesses
        try:
            unsettled = [it for it in accesses if not self.should_stop and not self._settle(it, thorough=False)]
            n_before = len(evidence.gaps) + len(evidence.faults)
            for bound in self.execution.loop_bounds:
                for check_loop in self.checks.of_each_loop:
                    if not self.should_stop:
                        check_loop(self, bound)
            loops_proved = n_before == len(evidence.gaps) + len(evidence.faults)
            while unsettled and not self.should_stop:
                self._settle(unsettled[0], thorough=True)
                unsettled.pop(0)
            # The accesses are all that happens only if the loops end as assumed and every instruction is modelled.
            if not self.should_stop and all(check(self) for check in self.checks.of_the_whole) and loops_proved:
                evidence.proved = set(filter(self._holds_everywhere, self.checks.of_each_access))
        except TimeoutError:
            self.add_gap(unsettled[0].instruction if unsettled else None, "the time limit ran out")
            self._unproved_sites |= {site_of(access, self._launch) for access in unsettled}
        sites = {site_of(access, self._launch) for access in accesses}
        covered = f"{len(sites - self._unproved_sites - evidence.faulty_sites)} of {len(sites)} accesses were proved"
        evidence.gaps = [replace(it, covered=covered) for it in evidence.gaps]
        return evidence

    def _holds_everywhere(self, check: Check) -> bool:
        if (
            check == "out-of-bounds"
            and "overflow" in self.checks.of_each_access
            and not self._holds_everywhere("overflow")
        ):
            # The bounds check leaves the lanes whose address wraps to the overflow check.
            return False

        def cannot_wrap(access: MemoryAccess) -> bool:
            return not any(expr.uses & WRAP for expr in (access.offset, access.nbytes, access.path, access.mask))

        return all(
            (it, check) in self._proofs or (check == "overflow" and cannot_wrap(it)) for it in self.execution.accesses
        )

    @property
    def should_stop(self) -> bool:
        return self._stop_at_fault and bool(self.evidence.faults)

    def add_gap(self, instruction: Instruction | None, reason: str) -> None:
        if (found := gap(self._launch, instruction, reason)) not in self.evidence.gaps:
            self.evidence.gaps.append(found)

    def add_fault(self, finding: Finding) -> None:
        """One wrap that spoils several loads of a tensor is one fault."""
        faults, key = self.evidence.faults, attrgetter("kind", "file", "line", "inlined_at", "tensor", "operation")
        if all(key(finding) != key(other) for other in faults):
            faults.append(finding)

    def leave_unproved(self, access: MemoryAccess, reason: str) -> None:
        self._unproved_sites.add(site_of(access, self._launch))
        self.add_gap(access.instruction, reason)

    def why_unproved(self, answer: Answer) -> str:
        return why_unproved(answer, self._launch)

    def _obligations(self, access: SimplifiedAccess) -> Iterator[Obligation]:
        """Yields each check's conditions, and records a proof if the caller has refuted them all."""
        for check, obligations_of in self.checks.of_each_access.items():
            obligations = list(obligations_of(access))
            yield from obligations
            if all(obligation.refuted for obligation in obligations):
                self._proofs.add((access.original, check))

    def _settle(self, access: MemoryAccess, *, thorough: bool) -> bool:
        """Returns False if a thorough check is still needed."""
        site = site_of(access, self._launch)
        if site in self.evidence.faulty_sites:
            return True
        if site in self._unproved_sites and (thorough or access is not self._last_of_site[site]):
            # This line cannot be proved. Its last instruction ends the tile, so it is still searched for a fault.
            return True
        self.solver.check_time()
        simplified, reason, hopeless = self.simplifier.simplify(access), None, False
        if "overflow" not in self.checks.of_each_access:
            simplified = simplified.as_executed()
        simplified, assumptions = with_fields_extracted(simplified, self._launch, self.solver)
        self.evidence.assumptions += assumptions
        for obligation in self._obligations(simplified):
            ask = self.solver.hunt if hopeless else self.solver.decide if thorough else self.solver.glance
            answer = ask(obligation.condition)
            replay = answer.witness
            if replay is not None and not self.explainer.rests_on_stray_load(access, replay):
                self.add_fault(obligation.explain(self.explainer, access, replay))
                self.evidence.vague |= not replay.is_certain(access.offset)
                self.evidence.faulty_sites.add(site)
                return True
            obligation.refuted = answer.refuted
            beyond_proof = replay is not None or any(map(is_unbounded, answer.doubts))
            if not answer.refuted and (reason is None or (beyond_proof and not hopeless)):
                why = "it depends on an earlier load that is out of bounds" if replay else self.why_unproved(answer)
                reason = f"the {name_of(access)} may {obligation.trouble}: {why}"
            hopeless |= beyond_proof
        if reason is not None and (thorough or hopeless):
            self.leave_unproved(access, reason)
        return reason is None or hopeless
