"""Keeps verify mode's largest differences on the device, where the replays of a CUDA graph also add to them.

Each update is followed by a copy to pinned memory. The log reads that copy, so it makes no CUDA call, which from
another thread would break a capture and at exit might fail.
"""

import threading
import time
from typing import Any

import torch
from torch import Tensor

from kernellib.engines._errors import PluginError
from kernellib.engines._log import log

COLUMNS = ("calls", "rows", "padded_rows", "largest")
MAX_QUANTITIES = 64
SECONDS_BETWEEN_LOGS = 10


class Differences:
    def __init__(self) -> None:
        self._places: dict[tuple[str, str], int] = {}
        # For each device, the table there and its copy on the host.
        self._tables: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self._logged: dict[tuple[str, str], float] = {}

    def add(self, label: str, quantity: str, by_row: Tensor, live: Tensor | None) -> None:
        """`by_row` has one difference a row, and a NaN counts as infinite. Rows that are not `live` are padding."""
        if not by_row.numel():
            return
        table, copy = self._tables.get(by_row.device) or self._allocate(by_row.device)
        place = self._places.setdefault((label, quantity), len(self._places))
        live = torch.ones_like(by_row, dtype=torch.bool) if live is None else live
        largest = by_row.double().nan_to_num(torch.inf, torch.inf).masked_fill(~live, 0).max()
        rows = live.sum()
        table[place, :3].add_(torch.stack([torch.ones_like(rows), rows, len(by_row) - rows]))
        table[place, 3].clamp_(min=largest)
        copy[place].copy_(table[place], non_blocking=True)

    def _allocate(self, device: torch.device) -> tuple[Tensor, Tensor]:
        is_cuda = device.type == "cuda"
        if is_cuda and torch.cuda.is_current_stream_capturing():
            raise PluginError("verify mode needs one eager call before a CUDA graph is captured; turn warm-up back on")
        if not self._tables:
            threading.Thread(target=self._watch, name="kernellib-verify", daemon=True).start()
        with torch.inference_mode(False):
            table = torch.zeros(MAX_QUANTITIES, len(COLUMNS), dtype=torch.float64, device=device)
            self._tables[device] = table, torch.zeros(table.shape, dtype=table.dtype, device="cpu", pin_memory=is_cuda)
        return self._tables[device]

    def read(self, wait: bool = True) -> dict[str, dict[str, dict[str, Any]]]:
        """By site, and then by quantity."""
        tables = [(table if wait else copy).tolist() for table, copy in list(self._tables.values())]
        found: dict[str, dict[str, dict[str, Any]]] = {}
        for (label, quantity), place in list(self._places.items()):
            *counts, largest = zip(*(table[place] for table in tables), strict=True)
            if sum(counts[0]):
                numbers = (*(int(sum(each)) for each in counts), max(largest))
                found.setdefault(label, {})[quantity] = dict(zip(COLUMNS, numbers, strict=True))
        return found

    def reset(self) -> None:
        for table, copy in self._tables.values():
            copy.copy_(table.zero_())
        self._logged.clear()

    def log(self, only_news: bool) -> None:
        for label, quantities in self.read(wait=False).items():
            for quantity, numbers in quantities.items():
                largest, calls = numbers["largest"], numbers["calls"]
                if not only_news or largest > self._logged.get((label, quantity), -1):
                    self._logged[label, quantity] = largest
                    log.info("%s, %s: the largest difference in %d calls is %.2g.", label, quantity, calls, largest)

    def _watch(self) -> None:
        while True:
            time.sleep(SECONDS_BETWEEN_LOGS)
            self.log(only_news=True)


differences = Differences()
