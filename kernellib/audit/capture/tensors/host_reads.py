"""Answers `.item()`, `.tolist()` and every other way in which a tensor's values reach Python."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernellib.audit.capture import patches, recording, unknown
from kernellib.audit.capture.frames import user_line
from kernellib.audit.capture.recording import RandomInput
from kernellib.audit.capture.tensors import contents, counts, derivations, memory, simulated
from kernellib.audit.capture.unknown import Unknown, UnknownList, UnknownText
from kernellib.audit.model.ranges.varying import Varying

_NUMPY_ASSERTIONS = ("allclose", "equal", "almost_equal", "array_equal", "array_almost_equal", "array_less")
_SAMPLED_INTEGERS = "Python read values from a random tensor. It got one sample, which holds both ends of the range."
_COMPUTED = (
    "Python reads an integer that a kernel computed from random inputs, or that depends on the order of its threads, "
    "so the launches that follow are only a sample."
)
_SAMPLED_FLOATS = "Python read random floats as numbers. They count as fixed contents, like those of a list."


def install() -> None:
    def patch_numpy(testing: Any) -> None:
        for name in _NUMPY_ASSERTIONS:
            patches.wrap(testing, f"assert_{name}", _assert_equal)

    patches.wrap(torch.testing, "assert_close", _assert_equal)
    patches.after_import("numpy.testing", patch_numpy)


def certain_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """The values on the CPU, if they are the same in every real run."""
    known = contents.known_of(tensor)
    if known.exact and known.sample is not None:
        return known.sample
    if known.bounds is not None and known.bounds.constant:
        return torch.full((), known.bounds.low, dtype=tensor.dtype).expand(tensor.shape)
    if known.bounds is not None and known.bounds.ordered:
        return (torch.arange(tensor.numel()) * known.bounds.step + known.bounds.low).to(tensor.dtype).view(tensor.shape)
    if tensor.dim() == 0 and (value := derivations.settled_value(tensor)) is not None:
        return torch.full((), value, dtype=tensor.dtype)
    return None


def possible_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """The certain values, or else those for one sample of the case's random inputs."""
    if (certain := certain_values(tensor)) is not None:
        return certain
    known = contents.known_of(tensor)
    if known.sample is None and tensor.dtype in contents.INTEGERS:
        simulated.note_need()
    is_computed = any(isinstance(source, simulated.Computed) for source in known.random_inputs)
    return known.sample if is_computed or not any(it.from_unknown_scores for it in known.random_inputs) else None


def read(tensor: torch.Tensor) -> torch.Tensor:
    """For code that needs real numbers. If there are none, the run ends."""
    with memory.unmocked():
        if (values := certain_values(tensor)) is not None:
            return values
        counts.note(tensor, values := possible_values(tensor))
        if values is None:
            unknown.refuse()
        mark_read(contents.known_of(tensor).random_inputs)
        if tensor.dtype not in contents.INTEGERS:
            recording.current().note(_SAMPLED_FLOATS)
        return values


def mark_read(random_inputs: Iterable[RandomInput], both_ways: bool = False) -> None:
    """Python has seen the sample of these inputs, so their other values may no longer fit the run."""
    run = recording.current()
    for source in random_inputs:
        source.read_at = source.read_at or user_line()
        if not both_ways and source not in run.inputs_read:
            run.inputs_read.append(source)
            run.note(_SAMPLED_INTEGERS)
            if isinstance(source, simulated.Computed):
                run.gap(_COMPUTED, covered="one of its values")


def item(tensor: torch.Tensor) -> Any:
    if tensor.numel() != 1:
        raise RuntimeError(f"a Tensor with {tensor.numel()} elements cannot be converted to Scalar")
    with memory.unmocked():
        if (bounds := contents.known_of(tensor).bounds) and isinstance(bounds.low, Varying) and bounds.constant:
            return bounds.low
        if (chosen := _chosen_number(tensor)) is not None:
            return chosen
        if certain_values(tensor) is None:
            if possible_values(tensor) is None or tensor.dtype not in contents.INTEGERS:
                return unknown.scalar(_kind_of(tensor))
            if tensor.dtype == torch.bool:
                return truth(tensor)
        return read(tensor).item()


def number(tensor: torch.Tensor) -> Any:
    """For code that needs a real number, as `int` does."""
    with memory.unmocked():
        chosen = _chosen_number(tensor)
    return read(tensor).item() if chosen is None else int(chosen)


def _chosen_number(tensor: torch.Tensor) -> Any:
    if certain_values(tensor) is not None:
        return None
    if (chosen := counts.chosen_number(tensor, possible_values(tensor))) is not None:
        mark_read(contents.known_of(tensor).random_inputs, both_ways=True)
    return chosen


def truth(tensor: torch.Tensor) -> bool:
    if tensor.numel() != 1:
        raise RuntimeError(f"Boolean value of Tensor with {tensor.numel()} values is ambiguous")
    return bool(compare(torch.is_nonzero, tensor))


def to_list(tensor: torch.Tensor) -> Any:
    def nested(shape: Sequence[int]) -> Any:
        return UnknownList(nested(shape[1:]) for _ in range(shape[0])) if shape else Unknown(kind)

    if tensor.dim() == 0:
        return item(tensor)
    with memory.unmocked():
        kind = _kind_of(tensor)
        if possible_values(tensor) is None and tensor.numel() <= contents.MOST_FLOATS:
            return nested(tensor.shape)
        return read(tensor).tolist()


def to_text(tensor: torch.Tensor, specification: str | None = None) -> str:
    """`repr`, or `format` with this specification."""
    if specification is not None and tensor.dim() == 0:
        return format(item(tensor), specification)
    with memory.unmocked():
        known = contents.known_of(tensor)
        if known.sample is not None and possible_values(tensor) is not None:
            return repr(known.sample) if known.exact else UnknownText(repr(known.sample))
        return UnknownText(f"tensor({unknown.TEXT}, size={tuple(tensor.shape)}, dtype={tensor.dtype})")


def compare(comparison: Callable[..., bool], *args: Any, **kwargs: Any) -> Any:
    """`allclose` and its like. Unless the answer is certain, the case is run with each."""
    if has_unknown_values((args, kwargs)):
        return unknown.scalar(bool)
    with memory.unmocked():
        sample_args, sample_kwargs = tree_map_only(torch.Tensor, possible_values, (args, kwargs))
        answer = comparison(*sample_args, **sample_kwargs)
        sampled = [it for it in _tensors((args, kwargs)) if certain_values(it) is None]
        for tensor in sampled:
            mark_read(contents.known_of(tensor).random_inputs, both_ways=True)
    return recording.current().choose(for_the_sample=answer) if sampled else answer


def _assert_equal(assertion: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if has_unknown_values((args, kwargs)):
        unknown.may_raise(AssertionError("The values differ."))
        return
    with memory.unmocked():
        sample_args, sample_kwargs = tree_map_only(torch.Tensor, possible_values, (args, kwargs))
        assertion(*sample_args, **sample_kwargs)


def has_unknown_values(tree: Any) -> bool:
    with memory.unmocked():
        return unknown.is_among(tree) or any(possible_values(tensor) is None for tensor in _tensors(tree))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _kind_of(tensor: torch.Tensor) -> type:
    if tensor.is_floating_point() or tensor.is_complex():
        return float if tensor.is_floating_point() else complex
    return bool if tensor.dtype == torch.bool else int
