"""How an offset grows with an index or a size, from each of the three things that can say so."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from kernellib.audit.model.findings import LaneTrace
from kernellib.audit.report.report import Report
from kernellib.limits import Limit, wrap


@dataclass(frozen=True)
class Growth:
    """`offsets` has the exact offset, in elements, at each index that is known. Between them it is drawn straight."""

    tensor: str
    # What the offset is the offset of, for the axis.
    subject: str
    offsets: dict[int, int]
    itemsize: int
    first_failing: int | None = None
    # A value of `limit` or more wraps, which takes `period` off it.
    limit: int = 2**31
    period: int = 2**32
    # The offset that goes wrong at `first_failing`, exact and as computed.
    fault: tuple[int, int] | None = None
    # The tensor's size when it first fails.
    gigabytes: float | None = None
    # Whether `first_failing` is the very first, or only the first of those that were looked at.
    is_exact: bool = True

    def wrapped(self, offset: float) -> float:
        lowest = self.limit - self.period
        return (offset - lowest) % self.period + lowest


def growth_of(source: Limit | Report | Mapping[int, LaneTrace] | None, index_name: str) -> Growth:
    if isinstance(source, Limit):
        return _from_limit(source, index_name)
    if isinstance(source, Report):
        return _from_report(source)
    if isinstance(source, Mapping):
        return _from_traces(source)
    if source is None:
        raise ValueError("there is no threshold to draw: index_limit found that this offset never overflows")
    raise TypeError(f"got a {type(source).__name__}; expected a Limit, an audit's report, or traces by index")


def _from_limit(limit: Limit, index_name: str) -> Growth:
    period = 2 ** int(limit.index_type.rpartition("int")[2])
    largest = wrap(-1, limit.index_type) if limit.index_type.startswith("u") else period // 2 - 1
    first = limit.first_failing
    last = max(math.ceil(max(1.2 * period, 1.7 * largest) / limit.stride), first + 2)
    indices = sorted({0, last, *range(max(first - 2, 0), first + 2)})
    offsets = {index: index * limit.stride + limit.reach for index in indices}
    fault = offsets[first], wrap(offsets[first], limit.index_type)
    subject = f"the {index_name}'s last element" if limit.reach else f"the {index_name}"
    return Growth("", subject, offsets, limit.itemsize, first, largest + 1, period, fault, limit.gigabytes)


def _from_report(report: Report) -> Growth:
    if report.search is None:
        raise ValueError("this report is of one size; give audit.check a range of sizes to find a threshold")
    wraps = (it for it in report.faults if it.landing and it.landing.offset_bytes != it.landing.intended_offset_bytes)
    fault = next(wraps, None)
    if fault is None or fault.landing is None or report.first_failing is None:
        raise ValueError(
            f"no offset wraps in this report, whose verdict is {report.verdict}; "
            "to show where 32 bits would fail, draw limits.index_limit(...)"
        )
    landing, first = fault.landing, report.first_failing[report.search.name]
    exact, computed = landing.intended_offset_bytes // landing.itemsize, landing.offset_bytes // landing.itemsize
    key = (fault.kernel, str(fault.tensor))
    offsets = {size: reach[key] for size, reach in sorted(report.search.last_offsets.items()) if key in reach}
    limit, period = _range_of_wrap(exact, computed)
    subject, gigabytes = f"the last element of {fault.tensor}", landing.storage_bytes / 1e9
    return Growth(
        str(fault.tensor), subject, offsets, landing.itemsize, first, limit, period, (exact, computed), gigabytes
    )


def _from_traces(traces: Mapping[int, LaneTrace]) -> Growth:
    """Follows the lane that wraps first, or else the furthest."""
    live = {
        index: [lane for lane in traces[index].lanes if not lane.state.startswith("masked")] for index in sorted(traces)
    }
    live = {index: lanes for index, lanes in live.items() if lanes}
    if not live:
        raise ValueError("traces has no live lane; give at least one trace that has")
    wraps = (
        (index, n) for index, lanes in live.items() for n, it in enumerate(lanes) if it.offset != it.intended_offset
    )
    first, chosen = next(wraps, (None, max(map(len, live.values()))))
    lanes = {index: every[min(chosen, len(every) - 1)] for index, every in live.items()}
    offsets = {index: lane.intended_offset for index, lane in lanes.items()}
    trace = traces[next(iter(live))]
    tensor, subject = trace.access.tensor, f"one lane into {trace.access.tensor}"
    if first is None:
        return Growth(tensor, subject, offsets, trace.itemsize)
    fault = lanes[first].intended_offset, lanes[first].offset
    gigabytes, is_exact = fault[0] * trace.itemsize / 1e9, first - 1 in offsets
    return Growth(tensor, subject, offsets, trace.itemsize, first, *_range_of_wrap(*fault), fault, gigabytes, is_exact)


def _range_of_wrap(exact: int, computed: int) -> tuple[int, int]:
    """The limit and the period. They are not 2^31 and 2^32 where the kernel counts bytes or rows, or has no sign."""
    period = abs(exact - computed)
    if period % 2**32 == 0 and exact > period:
        period = 2**32
    return period // 2 if computed < 0 else period, period
