"""The last step for every language: from parameter bytes and tensors to a record, and back to what it overwrote."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from kernellib.audit.capture import memory, recording
from kernellib.audit.capture.recording import Captured
from kernellib.audit.findings import Write
from kernellib.audit.records import Launch

Effects = tuple[list[memory.Named], Sequence[Write]]


def submit(launch: Launch, tensors: list[memory.Named], variant: str, config: str | None = None) -> Effects:
    """Have `launch` analysed. To `tensors` are added those that its parameters reach by address."""
    words = [word for data in launch.parameters for (word,) in struct.iter_unpack("<Q", data[: len(data) // 8 * 8])]
    tensors = tensors + memory.pointed_at(words, tensors)
    return tensors, recording.current().on_launch(_capture(launch, tensors, variant, config, cautious=False))


def _capture(
    launch: Launch, tensors: list[memory.Named], variant: str, config: str | None, cautious: bool = True
) -> Captured:
    """As a closure that names itself, this would keep the tensors alive, and they would count towards the peak."""
    declared, sampled = memory.describe(tensors, cautious)
    on_sample = replace(launch, tensors=sampled) if sampled else None
    distinct = not cautious and memory.has_no_repeats(tensors)
    fallback = partial(_capture, launch, tensors, variant, config) if distinct else None
    return Captured(replace(launch, tensors=declared), on_sample, variant, config, fallback)
