"""Reads an execution as a list of actions: the accesses to shared memory, and what orders them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from kernellib.audit.analysis.execution.markers import Signal, block_of
from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.execution.results import Execution, MemoryAccess, Step
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.symbolic.arithmetic import divide, modulo
from kernellib.audit.analysis.symbolic.expression import ONE, TRUE, ZERO, Expr, constant, table
from kernellib.audit.analysis.symbolic.logic import all_of, nonnegative
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.analysis.uses import Use
from kernellib.audit.ptx import synchronisation
from kernellib.audit.ptx.syntax import Instruction

# The operands of each kind. An mbarrier is named by its block's rank in the cluster and its address.
Kind = Literal[
    "access",  # rank, address, bytes
    "init",  # mbarrier, arrivals
    "arrive",  # mbarrier, arrivals, expected bytes
    "expect",  # mbarrier, expected bytes
    "signal",  # mbarrier, bytes: it counts the copy that the thread has just started
    "arrive after copies",  # mbarrier
    "wait",  # mbarrier, parity
    "peek",  # mbarrier, parity: a wait that the thread does not repeat if it fails
    "wait for own phase",  # mbarrier
    "commit",
    "wait for groups",  # the groups left in flight
    "block",  # the barrier's number, its threads, the warp
    "warp",  # the warp, its lanes
    "matrices",  # the warp, whose lanes all take part in an `ldmatrix` or `stmatrix`
    "products",  # the warpgroup, whose warps all take part in a `wgmma`
    "cluster",
]
# The sets of asynchronous accesses that a thread waits for apart. Those that signal an mbarrier are in none for long.
Queue = Literal["copies", "bulk copies", "products", "signalling"]
WARPGROUP_SIZE = 4 * WARP_SIZE
_ALL_LANES = 1 << WARP_SIZE


class NotModelledError(Exception):
    """The order of the accesses cannot be worked out. `cause` is the expression of which too little is known."""

    def __init__(self, instruction: Instruction | None, reason: str, cause: Expr = ZERO) -> None:
        super().__init__(reason)
        self.instruction, self.reason, self.cause = instruction, reason, cause


@dataclass(frozen=True, eq=False)
class Action:
    kind: Kind
    step: Step
    # The threads that may take it, and those that surely do.
    live: Expr
    sure: Expr
    operands: tuple[Expr, ...] = ()
    access: MemoryAccess | None = None

    @property
    def instruction(self) -> Instruction:
        return self.step.instruction


def queue_of(instruction: Instruction) -> Queue | None:
    """For an instruction that starts an asynchronous access, or that commits or waits for a group of them."""
    if instruction.opcode == "wgmma":
        return "products"
    if "mbarrier::complete_tx::bytes" in instruction.modifiers:
        return "signalling"
    if instruction.opcode == "cp" and "mbarrier" not in instruction.modifiers:
        return "bulk copies" if "bulk" in instruction.modifiers else "copies"
    return None


def is_of_an_mbarrier(access: MemoryAccess) -> bool:
    """Whether it is the update of an mbarrier, and not the data that the instruction moves."""
    return isinstance(access, Signal)


# Drops the wraps that cannot happen from a condition, and from expressions that matter only where it holds.
Simplify = Callable[..., tuple[Expr, tuple[Expr, ...]]]
# The uses of equal parts of a load.
UsesOf = Callable[[MemoryAccess], list[Use]]


class Reader:
    """Reads the actions of the block that has one rank in its cluster."""

    def __init__(self, execution: Execution, n_threads: int, n_blocks: int, simplify: Simplify, uses: UsesOf) -> None:
        self._steps, self._n_threads, self._n_blocks = execution.steps, n_threads, n_blocks
        self._simplify, self._uses = simplify, uses
        self._warp = table([thread // WARP_SIZE for thread in range(n_threads)])
        self._accesses: dict[int, list[MemoryAccess]] = defaultdict(list)
        for access in execution.shared_accesses:
            assert access.moment is not None
            self._accesses[access.moment.position - 1].append(access)

    def actions(self, rank: int) -> list[Action]:
        found: list[Action] = []
        for position, step in enumerate(self._steps):
            accesses = self._accesses.get(position, [])
            if not any(it.startswith("multicast") for it in step.instruction.modifiers):
                found += self._of_step(step, accesses, constant(rank))
                continue
            for target in range(self._n_blocks):
                is_sent = nonnegative(modulo(divide(machine(step.selectors[-1]), 1 << target), 2) - 1)
                sent = [replace(it, path=all_of([it.path, is_sent])) for it in accesses]
                found += self._of_step(step, sent, constant(target), is_multicast=True)
        return _without_repeats(found)

    def _of_step(
        self, step: Step, accesses: list[MemoryAccess], own: Expr, *, is_multicast: bool = False
    ) -> Iterator[Action]:
        data = [it for it in accesses if not is_of_an_mbarrier(it)]
        for access in accesses:
            live, (offset, nbytes) = self._simplified(all_of([access.path, access.mask]), access.offset, access.nbytes)
            is_own = is_multicast or self._n_blocks == 1
            place = (own if is_own else block_of(access, own), offset + access.tensor.storage.address)
            yield from self._parts(Action("access", step, live, live, (*place, nbytes), access))
            if is_of_an_mbarrier(access) and (operation := _on_an_mbarrier(step, data)) is not None:
                operands = self._simplified(live, *operation[1:])[1]
                yield Action(operation[0], step, live, live, (*place, *operands), access)
        for kind, *given in self._between_threads(step):
            live, operands = self._simplified(step.path, *given)
            yield Action(kind, step, live, live, operands)

    def _simplified(self, live: Expr, *exprs: Expr) -> tuple[Expr, tuple[Expr, ...]]:
        live, exprs = self._simplify(live, *exprs)
        return machine(live), tuple(map(machine, exprs))

    def _parts(self, whole: Action) -> Iterator[Action]:
        """A load counts only where its value is used."""
        assert whole.access is not None
        uses = self._uses(whole.access) if whole.access.operation == "load" else [Use(TRUE, TRUE)]
        rank, address, nbytes = whole.operands
        uses = uses[:1] if len(set(uses)) == 1 else uses
        size = nbytes if len(uses) == 1 else constant(nbytes.high // len(uses))
        for place, use in enumerate(uses):
            live, sure = (all_of([whole.live, it]) for it in use)
            yield replace(whole, live=live, sure=sure, operands=(rank, address + size * place, size))

    def _between_threads(self, step: Step) -> Iterator[tuple[Kind, *tuple[Expr, ...]]]:
        instruction, given = step.instruction, step.selectors
        modifiers, warp = instruction.modifiers, self._warp
        if instruction.opcode == "tcgen05" and not {"mma", "cp", "commit"}.isdisjoint(modifiers):
            raise NotModelledError(instruction, f"the order that {instruction.mnemonic} gives is not modelled")
        if "cta_group::2" in modifiers or "try_cancel" in modifiers:
            raise NotModelledError(instruction, f"which blocks {instruction.mnemonic} signals is not modelled")
        if instruction.opcode in ("ldmatrix", "stmatrix"):
            yield "matrices", warp
        elif "commit_group" in modifiers:
            yield ("commit",)
        elif "wait_all" in modifiers:
            yield from (("commit",), ("wait for groups", ZERO))
        elif "wait_group" in modifiers:
            yield "wait for groups", given[0]
            if instruction.opcode == "wgmma":
                yield "products", divide(warp, WARPGROUP_SIZE // WARP_SIZE)
        elif instruction.opcode in ("bar", "barrier"):
            if "cluster" in modifiers:
                yield ("cluster",)
            elif not given:
                raise NotModelledError(instruction, f"{instruction.mnemonic} names no barrier")
            elif "warp" in modifiers:
                yield "warp", warp, modulo(machine(given[0]), _ALL_LANES)
            elif len(given) == 1:
                yield "block", given[0], constant(self._n_threads), ZERO
            else:
                yield "block", given[0], given[1], warp


def _on_an_mbarrier(step: Step, data: list[MemoryAccess]) -> tuple[Kind, *tuple[Expr, ...]] | None:
    instruction, given = step.instruction, step.selectors
    modifiers = instruction.modifiers
    if instruction.opcode != "mbarrier":
        if "mbarrier" in modifiers:
            return ("arrive after copies",)
        if not data:
            raise NotModelledError(instruction, f"the bytes that {instruction.mnemonic} signals are not known")
        return "signal", data[0].nbytes
    if "inval" in modifiers:
        return None
    if "arrive" in modifiers or "arrive_drop" in modifiers:
        if "expect_tx" in modifiers and given:
            return "arrive", ONE, given[0]
        return "arrive", given[0] if given else ONE, ZERO
    if synchronisation.waits_on_an_mbarrier(instruction) and len(given) > 1:
        is_repeated = given[-1] is ONE
        if "parity" in modifiers:
            return "wait" if is_repeated else "peek", modulo(machine(given[0]), 2)
        if _is_from_this_iteration(given[0], step):
            return ("wait for own phase",) if is_repeated else None
        raise NotModelledError(instruction, "it is not known which arrival gave the state that this wait takes")
    if given and ("init" in modifiers or "expect_tx" in modifiers):
        return "init" if "init" in modifiers else "expect", given[0]
    raise NotModelledError(instruction, f"{instruction.mnemonic} is not modelled")


def _is_from_this_iteration(state: Expr, wait: Step) -> bool:
    """Whether the state comes straight from an arrival, and not from one of an earlier iteration."""
    indices = tuple(it.index for it in wait.passes)
    origins = [it for it in variables_in([machine(state)]) if it.op == "unknown"]
    return bool(origins) and all(
        isinstance(it.data, tuple)
        and getattr(it.data[0], "opcode", None) == "mbarrier"
        and it.args[1:] == indices[: len(it.args) - 1]
        for it in origins
    )


def _without_repeats(actions: list[Action]) -> list[Action]:
    """A run of `ldmatrix` needs its lanes to meet only once, at the end."""
    kept: list[Action] = []
    for action in actions:
        if action.kind == "matrices" and len(kept) > 1 and kept[-1].instruction is action.instruction:
            before = kept[-2]
            is_alike = before.kind == "matrices" and before.live is action.live
            if is_alike and before.step.passes == action.step.passes and action.instruction.opcode == "ldmatrix":
                del kept[-2]
        kept.append(action)
    return kept
