"""Watches a run of the barriers, for a thread that misses a message in a slot that it reads, or reads one twice."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from kernellib.audit.analysis.execution.messages import Element
from kernellib.audit.analysis.pipelines.actions import is_of_an_mbarrier
from kernellib.audit.analysis.pipelines.touches import Array, Touch
from kernellib.audit.ptx.syntax import Instruction

_SEVERAL = 2


class Turns:
    """`sizes` has the bytes of each element that sends or takes a message."""

    def __init__(self, sizes: Mapping[Element, int], n_threads: int) -> None:
        self.are_kept = True
        self._n_threads = n_threads
        self._elements: dict[Instruction, list[tuple[int, int]]] = defaultdict(list)
        for (instruction, offset), nbytes in sizes.items():
            self._elements[instruction].append((offset, nbytes))
        # By slot and thread, the messages that have come since its last load.
        self._unread: dict[tuple[Array, int, int], np.ndarray] = {}

    def note(self, touch: Touch) -> None:
        elements = () if is_of_an_mbarrier(touch.access) else self._elements.get(touch.access.instruction, ())
        made = {
            (touch.array, start + offset, nbytes): touch.threads[touch.starts == start]
            for start in (set(touch.starts.tolist()) if elements else ())
            for offset, nbytes in elements
        }
        for slot, threads in made.items():
            unread = self._unread.setdefault(slot, np.zeros(self._n_threads, np.int8))
            if touch.access.operation == "load":
                self.are_kept &= bool((unread[threads] == 1).all())
                unread[threads] = 0
            else:
                self.are_kept &= len(threads) == 1
                np.minimum(unread + 1, _SEVERAL, out=unread)
        for slot, unread in self._unread.items() if touch.access.operation != "load" else ():
            array, start, nbytes = slot
            if slot not in made and array == touch.array and touch.possibly >> start & (1 << nbytes) - 1:
                # Something else has overwritten the message.
                unread[:] = _SEVERAL

    def state(self) -> Hashable:
        return tuple(it.tobytes() for it in self._unread.values())
