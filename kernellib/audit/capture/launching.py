"""The last step for every language: makes a launch's record, has it analysed, and returns what it may write."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from kernellib.audit.capture import recording
from kernellib.audit.capture.recording import Captured
from kernellib.audit.capture.tensors import counts, derivations, memory, simulated
from kernellib.audit.model.findings import Write
from kernellib.audit.model.records import Launch

Effects = tuple[list[memory.Named], Sequence[Write]]


def submit(launch: Launch, tensors: list[memory.Named], variant: str, config: str | None = None) -> Effects:
    """Have `launch` analysed, with `tensors` and any others that its parameters point at."""
    words = [word for data in launch.parameters for (word,) in struct.iter_unpack("<Q", data[: len(data) // 8 * 8])]
    tensors = tensors + memory.pointed_at(words, tensors)
    captured = _capture(launch, tensors, variant, config, cautious=False)
    return tensors, simulated.added_to(recording.current().on_launch(captured), captured.launch, tensors)


def _capture(
    launch: Launch, tensors: list[memory.Named], variant: str, config: str | None, cautious: bool = True
) -> Captured:
    """A recursive closure would form a reference cycle, keep the tensors alive and inflate peak memory."""
    declared, sampled = memory.describe(tensors, cautious)
    on_sample = replace(launch, tensors=sampled) if sampled else None
    distinct = not cautious and memory.has_no_repeats(tensors)
    fallback = partial(_capture, launch, tensors, variant, config) if distinct else None
    launch = replace(launch, tensors=declared)
    derived = partial(derivations.added_to, launch, tensors, counts.relation())
    return Captured(launch, on_sample, variant, config, fallback, derived)
