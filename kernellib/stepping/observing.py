"""Runs every launch in full, and notes who stored to each address and which statements ran."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from kernellib.audit.model.records import SourceLine
from kernellib.stepping._host import Host
from kernellib.stepping._launch import Index, Launch
from kernellib.stepping._program import Program
from kernellib.stepping.running import MAX_FAULTS, Run, _intercepted


@dataclass(frozen=True, eq=False)
class Store:
    """The lanes of one store or atomic that were executed. `storage` is the address at which their storage starts."""

    kernel: str
    program: Index
    source: SourceLine
    storage: int
    addresses: np.ndarray
    lane_bytes: int


@dataclass
class Observed(Run):
    stores: list[Store] = field(default_factory=list)
    # The first line of each statement that ran.
    lines: set[tuple[str, int]] = field(default_factory=set)
    # Each storage that a kernel was given, by its address, with the parameter's name. None is freed and used again.
    storages: dict[int, tuple[str, torch.UntypedStorage]] = field(default_factory=dict)

    def stores_to(self, address: int) -> list[Store]:
        return [
            each
            for each in self.stores
            if ((each.addresses <= address) & (address < each.addresses + each.lane_bytes)).any()
        ]


@contextmanager
def observed() -> Iterator[Observed]:
    """As `interpreted`, but what kernels write to tensors that were not made on the card is taken back at the end."""
    seen = Observed()
    host = _ObservingHost(seen)

    def run_in_full(launch: Launch) -> None:
        seen.launches.append((launch.name, launch.grid))
        with host.set_aside():
            for name, given in launch._given.items():
                for tensor in (getattr(each, "base", each) for each in tree_leaves(given)):
                    if isinstance(tensor, torch.Tensor):
                        storage = host.on_cpu(tensor).untyped_storage()
                        seen.storages.setdefault(storage.data_ptr(), (name, storage))
        host.program = _ObservingProgram(launch.name, seen)
        for _ in launch.run(host.program):
            del seen.faults[MAX_FAULTS:]

    with _intercepted(run_in_full, host):
        yield seen


class _ObservingProgram(Program):
    def __init__(self, kernel: str, seen: Observed) -> None:
        super().__init__(kernel, seen.faults.append)
        self._observed = seen

    def begin(self, number: int) -> None:
        super().begin(number)
        place = self.where()
        self._observed.lines.add((place.file, place.line))


class _ObservingHost(Host):
    program: Program

    def __init__(self, seen: Observed) -> None:
        super().__init__(undoes=True)
        self._observed = seen

    def before_write(self, storage: torch.UntypedStorage, addresses: np.ndarray, lane_bytes: int) -> None:
        super().before_write(storage, addresses, lane_bytes)
        program = self.program
        store = Store(program.kernel, program.index, program.where(), storage.data_ptr(), addresses, lane_bytes)
        if addresses.size:
            self._observed.stores.append(store)
