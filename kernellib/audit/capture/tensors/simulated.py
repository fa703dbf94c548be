"""Gives the integers that a kernel computes their values, by simulating it. Only a second call of the case does so.

They are exact if its inputs are and no order of threads matters. Otherwise they are a sample, in which to find a fault.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from kernellib.audit.analysis.simulation.memory import Memory
from kernellib.audit.analysis.simulation.running import simulate
from kernellib.audit.capture.recording import RandomInput
from kernellib.audit.capture.tensors import contents
from kernellib.audit.model.findings import Write
from kernellib.audit.model.records import Launch
from kernellib.audit.model.written import Written


class Computed(RandomInput):
    """Marks a sample that a simulated kernel gave."""


@dataclass(frozen=True)
class SampledWrite(Write):
    # One possibility for the whole storage afterwards, and what it depends on.
    sample: bytes = field(default=b"", repr=False)
    random_inputs: frozenset[RandomInput] = frozenset()


@dataclass
class Simulation:
    is_on: bool = False
    # Whether a launch has left integers whose values are not known, and whether anything has needed some since.
    has_unknown_integers: bool = False
    could_help: bool = False


_current = Simulation()


@contextmanager
def switched(is_on: bool) -> Iterator[Simulation]:
    global _current
    _current = Simulation(is_on)
    try:
        yield _current
    finally:
        _current = Simulation()


def is_on() -> bool:
    return _current.is_on


def note_need() -> None:
    """Python or a launch takes integers whose values are not known."""
    _current.could_help |= _current.has_unknown_integers


def added_to(writes: Sequence[Write], launch: Launch, tensors: Sequence[tuple[str, torch.Tensor]]) -> Sequence[Write]:
    """The writes of a launch, with what it leaves in each storage of integers."""
    views = [(argument.storage, tensor) for argument, (_, tensor) in zip(launch.tensors, tensors, strict=True)]
    others = {storage.address for storage, tensor in views if tensor.dtype not in contents.INTEGERS}
    integers = {storage.address: (storage, tensor) for storage, tensor in views if storage.address not in others}
    if any(storage.contents is None and storage.written != Written() for storage, _ in integers.values()):
        note_need()
    small = {address: it for address, it in integers.items() if contents.is_small(it[1])}
    if all(it.only_reads or it.contents or it.storage_address not in small for it in writes):
        return writes
    _current.has_unknown_integers = True
    if not _current.is_on:
        return writes
    known = {address: contents.known_of(contents.whole(tensor)) for address, (_, tensor) in small.items()}
    memories = {address: Memory(small[address][0].nbytes, _as_bytes(it.sample)) for address, it in known.items()}
    if (storages := simulate(launch, memories)) is None:
        return writes
    sampled = [known[it] for it in storages.read if known[it].sample is not None and not known[it].exact]
    random_inputs = frozenset[RandomInput]([Computed()]).union(*(it.random_inputs for it in sampled))

    def with_values(write: Write) -> Write:
        memory, before = memories[write.storage_address], known[write.storage_address]
        unknown, is_written = memory.unknown[: memory.nbytes] != 0, memory.is_written[: memory.nbytes] != 0
        # What nothing has written of a `torch.empty` may hold anything, such as zeros.
        if (unknown & is_written if small[write.storage_address][0].written == Written() else unknown).any():
            return write
        data = memory.data[: memory.nbytes].tobytes()
        if not (sampled or storages.depends_on_order or unknown.any()) and (before.exact or is_written.all()):
            return replace(write, contents=data)
        return SampledWrite(**vars(write), sample=data, random_inputs=random_inputs | before.random_inputs)

    return [it if it.only_reads or it.contents or it.storage_address not in small else with_values(it) for it in writes]


def _as_bytes(sample: torch.Tensor | None) -> bytes | None:
    return None if sample is None else sample.view(torch.uint8).numpy().tobytes()
