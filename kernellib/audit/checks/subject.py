"""One launch, as the checks of the whole launch see it. A further execution is made only when a check asks for it."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cached_property

from kernellib.audit.analysis.copied_uses import CopiedUses
from kernellib.audit.analysis.execution.kernel import execute
from kernellib.audit.analysis.execution.results import Execution, MemoryAccess
from kernellib.audit.analysis.execution.state import Options
from kernellib.audit.analysis.explain.explainer import Explainer, gap
from kernellib.audit.analysis.explain.sites import site_of
from kernellib.audit.analysis.footprints import Footprint, Member, footprints
from kernellib.audit.analysis.proof.solver import Solver
from kernellib.audit.analysis.symbolic.arithmetic import multiply
from kernellib.audit.analysis.symbolic.expression import Expr, remembered, symbol
from kernellib.audit.analysis.symbolic.logic import all_of, differs, less
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.analysis.uses import Uses
from kernellib.audit.checks.simplifying import Simplifier
from kernellib.audit.model.findings import Assumption, Finding, Gap
from kernellib.audit.model.records import Launch

# What a check of the whole launch yields. It has proved the launch if it ends without a fault or a gap.
Remark = Finding | Gap | Assumption


class View:
    """One execution of the launch, with what is needed to ask about it."""

    def __init__(self, launch: Launch, options: Options, execution: Execution, deadline: float) -> None:
        self.launch, self.options, self.execution = launch, options, execution
        self.deadline = deadline
        self.n_threads = math.prod(launch.block)
        self.solver = Solver(execution.facts, deadline)
        self.explainer = Explainer(launch, execution.programs)
        self.simplifier = Simplifier(self.solver)

    @cached_property
    def uses(self) -> Uses:
        """Only for a view that follows floats, or that was made for uses."""
        return Uses(self.execution, self.n_threads)

    @cached_property
    def copied_uses(self) -> CopiedUses:
        is_managed = self.launch.compiler_manages_shared_memory
        return CopiedUses(self.execution, self.uses, self.n_threads, compiler_manages_memory=is_managed)

    def member(self, access: MemoryAccess) -> Member:
        """The access as the GPU makes it. A tiled copy gets a symbol for each axis of its box."""
        simplified = self.simplifier.simplify(access).as_executed()
        offset, live = simplified.offset + (access.tensor.address - access.tensor.storage.address), simplified.runs
        offset = self.simplifier.drop_impossible_casts(live, offset)
        if access.box is not None:
            offset += machine(access.box.first)
            for axis, (count, stride) in enumerate(access.box.axes):
                index = _box_index(axis, machine(count).high)
                offset, live = offset + multiply(index, machine(stride)), all_of([live, less(index, machine(count))])
        return Member(access, offset, simplified.nbytes, live)

    def footprints(
        self, members: Iterable[Member], apart: Callable[[MemoryAccess], Hashable] = lambda _: None
    ) -> list[Footprint]:
        """Merges the members of each line, tensor and loop, except those that `apart` tells apart."""
        groups: dict[Hashable, list[Member]] = defaultdict(list)
        for member in members:
            access = member.access
            groups[site_of(access, self.launch), access.passes, access.alignment, apart(access)].append(member)
        return [footprint for group in groups.values() for footprint in footprints(group, self.n_threads)]


def _box_index(axis: int, count: int) -> Expr:
    return remembered(("box", axis, count), lambda: symbol("box", 0, max(count, 1) - 1)).expr


class Subject:
    """`main` is the execution on which the addresses were proved."""

    def __init__(self, main: View, deadline: float, *, quick: bool) -> None:
        self.launch, self.main, self.quick, self._deadline = main.launch, main, quick, deadline
        # Confirming the messages between warps takes the same executions as the checks do.
        self._views: list[View] = remembered(("views", main), list)

    def of(self, launch: Launch) -> "Subject":
        """The subject for a launch that differs from this one only in what is known of its tensors."""
        options, deadline = self.main.options, self._deadline
        return Subject(View(launch, options, execute(launch, options, deadline), deadline), deadline, quick=self.quick)

    def instrumented(self, *, follows_floats: bool = False) -> View:
        """Its accesses have their moments, and it has the accesses to shared memory too."""
        options = replace(self.main.options, unrolled=frozenset(), instrumented=True, follows_floats=follows_floats)
        return self.view_with(replace(options, for_uses=follows_floats))

    def for_uses(self) -> View:
        """Tells which loaded values are used, at less cost than a view that follows floats."""
        return self.view_with(replace(self.main.options, unrolled=frozenset(), instrumented=True, for_uses=True))

    def unrolled(self, view: View) -> View | None:
        """The same view with its loops stepped through, if some have no closed form and that can be done."""
        loops = frozenset(view.execution.approximated)
        if not loops or view.options.unrolled:
            return None
        finer = self.view_with(replace(view.options, unrolled=loops))
        return None if self.gaps_in(finer) else finer

    def view_with(self, options: Options) -> View:
        if all(view.options != options for view in self._views):
            execution = execute(self.launch, options, self._deadline)
            self._views.append(View(self.launch, options, execution, self._deadline))
        return next(view for view in self._views if view.options == options)

    def gaps_in(self, view: View) -> list[Gap]:
        """Why the view may miss something that the kernel does. No proof on it counts unless this is empty."""
        main, execution, refutes = self.main.execution, view.execution, view.solver.refutes
        settled = {it.branch for it in main.loop_bounds} | {it.instruction for it in main.obstacles}
        gaps = [
            gap(self.launch, bound.branch, "the number of iterations of this loop is not known")
            for bound in execution.loop_bounds
            if bound.branch not in settled
            and not refutes(machine(all_of([bound.path, differs(bound.tested, bound.assumed)])))
        ]
        obstacles = [it for it in execution.obstacles if it.instruction not in settled or view.options.unrolled]
        return gaps + [gap(self.launch, it.instruction, it.reason) for it in obstacles if not refutes(machine(it.path))]

    def gaps_in_shared_memory(self, view: View, *, of_places_only: bool = False) -> list[Gap]:
        """As `gaps_in`, and the accesses to shared memory that are not modelled."""
        unmodelled = {
            gap(self.launch, it.instruction, it.reason): None
            for it in view.execution.shared_obstacles
            if not (of_places_only and it.is_remote) and not view.solver.refutes_quickly(machine(it.path))
        }
        return [*self.gaps_in(view), *unmodelled]
