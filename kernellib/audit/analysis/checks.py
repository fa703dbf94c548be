"""The questions asked of every access and every loop."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from kernellib.audit.analysis import explain
from kernellib.audit.analysis.execution.results import Execution, LoopBound, MemoryAccess
from kernellib.audit.analysis.geometry import storage_extent, ways_out
from kernellib.audit.analysis.proof.solver import Answer, Solver, is_unbounded
from kernellib.audit.analysis.proof.specialising import specialised
from kernellib.audit.analysis.symbolic.arithmetic import modulo
from kernellib.audit.analysis.symbolic.expression import FALSE, WRAP, Atom, Expr
from kernellib.audit.analysis.symbolic.logic import all_of, at_least, conjuncts, differs, less, negate
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, intended, machine, rebuild
from kernellib.audit.analysis.symbolic.words import intended_reading
from kernellib.audit.findings import Finding, Gap
from kernellib.audit.ptx.syntax import Instruction
from kernellib.audit.records import Launch, SourceLine

_WIDEST_ACCESS = 16
Site = tuple[SourceLine, tuple[SourceLine, ...], str, str]


def site_of(access: MemoryAccess, launch: Launch) -> Site:
    """One line of source becomes many instructions, and is reported once for each tensor."""
    location = explain.location_of(access.instruction, launch)
    return location.source, location.inlined_at, access.operation, access.tensor.name


@dataclass
class Verdicts:
    faults: list[Finding] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    faulty_sites: set[Site] = field(default_factory=set)
    # Whether some fault is certain, but not the address that its report shows.
    vague: bool = False


class Checker:
    def __init__(self, launch: Launch, execution: Execution, solver: Solver, *, stop_at_fault: bool) -> None:
        self._launch, self._execution, self._solver, self._stop_at_fault = launch, execution, solver, stop_at_fault
        self._explainer = explain.Explainer(launch, execution.programs)
        self._verdicts = Verdicts()
        self._open_sites: set[Site] = set()
        self._last_of_site = {site_of(access, launch): access for access in execution.accesses}
        self._cleaners: dict[Expr, Rewrite] = {}

    def run(self) -> Verdicts:
        """Everything gets a quick look before anything gets a long one, so that no hard proof delays a plain fault."""
        accesses, verdicts = self._execution.accesses, self._verdicts
        unsettled = accesses
        try:
            unsettled = [access for access in accesses if not self._done() and not self._check(access, thorough=False)]
            for bound in self._execution.loop_bounds:
                if not self._done():
                    self._check_loop(bound)
            while unsettled and not self._done():
                self._check(unsettled[0], thorough=True)
                unsettled.pop(0)
            for access in accesses if not self._verdicts.faults else ():
                self._check_alignment(access)
            for obstacle in self._execution.obstacles:
                if not self._done() and not self._is_unreachable(obstacle.path):
                    self._add_gap(obstacle.instruction, obstacle.reason)
        except TimeoutError:
            self._add_gap(unsettled[0].instruction if unsettled else None, "the time limit ran out")
            self._open_sites |= {site_of(access, self._launch) for access in unsettled}
        sites = {site_of(access, self._launch) for access in accesses}
        covered = f"{len(sites - self._open_sites - verdicts.faulty_sites)} of {len(sites)} accesses were proved"
        verdicts.gaps = [Gap(gap.kernel, gap.file, gap.line, gap.reason, covered) for gap in verdicts.gaps]
        return verdicts

    def _done(self) -> bool:
        return self._stop_at_fault and bool(self._verdicts.faults)

    def _is_unreachable(self, path: Expr) -> bool:
        return all(self._solver.refutes(reading(path)) for reading in (machine, intended))

    def _add_gap(self, instruction: Instruction | None, reason: str) -> None:
        gap = explain.gap(self._launch, instruction, reason)
        if gap not in self._verdicts.gaps:
            self._verdicts.gaps.append(gap)

    def _add_fault(self, finding: Finding) -> None:
        """One wrap that spoils several loads of a tensor is one fault."""
        faults, key = self._verdicts.faults, attrgetter("kind", "file", "line", "inlined_at", "tensor", "operation")
        if all(key(finding) != key(other) for other in faults):
            faults.append(finding)

    def _why_open(self, answer: Answer) -> str:
        if answer.doubts:
            return explain.describe_doubts(answer.doubts, self._launch)
        return "the solver found neither a proof nor a witness"

    def _check(self, access: MemoryAccess, *, thorough: bool) -> bool:
        """Whether the access is settled."""
        site = site_of(access, self._launch)
        if site in self._verdicts.faulty_sites:
            return True
        if site in self._open_sites and (thorough or access is not self._last_of_site[site]):
            # No proof is to be had. The instruction that ends the tile still gets a look, in case of a plain fault.
            return True
        self._solver.check_time()
        reason, hopeless = None, False
        for overflows, claim in self._violations(access):
            ask = self._solver.hunt if hopeless else self._solver.decide if thorough else self._solver.glance
            answer = ask(claim)
            replay = answer.witness
            if replay is not None and not self._explainer.rests_on_stray_load(access, replay):
                finding = self._explainer.overflow(access, replay) if overflows else None
                self._add_fault(finding or self._explainer.access("out-of-bounds", access, replay))
                self._verdicts.vague |= not replay.is_certain(access.offset)
                self._verdicts.faulty_sites.add(site)
                return True
            beyond_proof = replay is not None or any(map(is_unbounded, answer.doubts))
            if not answer.refuted and (reason is None or (beyond_proof and not hopeless)):
                trouble = "overflow" if overflows else "leave the tensor"
                why = "it depends on an earlier load that is out of bounds" if replay else self._why_open(answer)
                reason = f"the {explain.name_of(access)} may {trouble}: {why}"
            hopeless |= beyond_proof
        if reason is not None and (thorough or hopeless):
            self._open_sites.add(site)
            self._add_gap(access.instruction, reason)
        return reason is None or hopeless

    def _violations(self, access: MemoryAccess) -> Iterator[tuple[bool, Expr]]:
        """Each way for the access to be wrong, and whether that is an overflow."""
        mask, offset = specialised(access.path, (access.mask, access.offset))
        live, (offset, nbytes) = self._without_idle_wraps(all_of([access.path, mask]), offset, access.nbytes)
        runs, should_run = machine(live), intended(live)
        for expr in (offset, nbytes):
            if expr.uses & WRAP:
                yield True, all_of([runs, should_run, differs(machine(expr), intended(expr))])
        if live.uses & WRAP:
            yield True, all_of([runs, negate(should_run)])
            yield True, all_of([should_run, negate(runs)])
        for outside in ways_out(intended(offset), intended(nbytes), storage_extent(access.tensor)):
            yield False, all_of([runs, should_run, outside, negate(differs(machine(offset), intended(offset)))])

    def _without_idle_wraps(self, live: Expr, *exprs: Expr) -> tuple[Expr, tuple[Expr, ...]]:
        """Drop each wrap that cannot happen where the wrap-free part of `live` holds."""
        while True:
            given = all_of(part for part in conjuncts(live) if not part.uses & WRAP)
            clean = self._cleaners.get(given) or self._cleaners.setdefault(given, self._cleaner(given))
            cleaned = clean(live)
            if cleaned is live:
                return live, tuple(map(clean, exprs))
            live = cleaned

    def _cleaner(self, given: Expr) -> Rewrite:
        def replace(atom: Atom, args: Arguments) -> Expr:
            if atom.op == "wrap" and not args[0].uses & WRAP:
                ways = (at_least(args[0], atom.data.high + 1), less(args[0], atom.data.lowest_intended))
                if all(self._solver.refutes_quickly(all_of([given, way])) for way in ways):
                    unsigned = not atom.data.signed
                    if unsigned and not self._solver.refutes_quickly(all_of([given, less(args[0], 0)])):
                        return intended_reading(args[0], atom.data)
                    return args[0]
            return rebuild(atom, args)

        return Rewrite(replace, lambda atom: bool(atom.uses & WRAP))

    def _check_alignment(self, access: MemoryAccess) -> None:
        """Alignment is not proved. But a launch that is seen to die of it must not be called clean."""
        size = min(access.nbytes.high, _WIDEST_ACCESS)
        if not access.nbytes.is_constant or size.bit_count() != 1:
            return
        misplaced = modulo(machine(access.offset) + access.tensor.address, size)
        claim = all_of([machine(access.path), machine(access.mask), at_least(misplaced, 1)])
        if claim is not FALSE and self._solver.hunt(claim).witness:
            what = f"the {size}-byte {explain.name_of(access)}"
            self._add_gap(access.instruction, f"{what} is misaligned for a live lane, which stops the kernel on a GPU")
            self._open_sites.add(site_of(access, self._launch))

    def _check_loop(self, bound: LoopBound) -> None:
        path, (tested,) = self._without_idle_wraps(bound.path, bound.tested)
        repeats = machine(tested)
        for first, second in ((repeats, bound.assumed), (bound.assumed, repeats)):
            answer = self._solver.decide(all_of([machine(path), intended(path), first, negate(second)]))
            if answer.refuted:
                continue
            replay = answer.witness
            if replay is not None and replay.machine(bound.tested) != replay.intended(bound.tested):
                finding = self._explainer.loop_overflow(bound, replay)
                if not any((f.file, f.line) == (finding.file, finding.line) for f in self._verdicts.faults):
                    self._verdicts.faults.append(finding)
            else:
                why = "its counter can step past its end" if replay else self._why_open(answer)
                self._add_gap(bound.branch, f"the number of passes of this loop is not known: {why}")
            return
