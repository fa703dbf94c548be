"""Answers `.item()`, `.tolist()` and every other way in which a tensor's values reach Python."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernellib.audit.capture import memory, recording, shadows
from kernellib.audit.capture.frames import user_frame, user_line
from kernellib.audit.capture.recording import Draw
from kernellib.audit.capture.uses import Use, use_at

_STEERED = "Python acts on a value that only a real run could give, so what it launches next is unknown."
_NOT_CHECKED = "No kernel runs, so the values that the case prints or asserts are made up, and not checked."


def read(tensor: torch.Tensor) -> torch.Tensor:
    """The values on the CPU: the true ones, a sample, or made-up ones where that cannot change what is launched."""
    facts = shadows.facts_of(tensor)
    if facts.sample is not None and (facts.exact or not facts.draws):
        return facts.sample
    if facts.bounds is not None and facts.bounds.constant:
        return _filled(tensor, facts.bounds.low)
    if facts.bounds is not None and facts.bounds.ordered:
        return (torch.arange(tensor.numel()) * facts.bounds.step + facts.bounds.low).to(tensor.dtype).view(tensor.shape)

    use, passing_answer = use_at(user_frame())
    if facts.sample is not None:
        if use > Use.SHOWN:
            pin(facts.draws, steers=use > Use.CHECKED)
        return facts.sample
    run = recording.current()
    if use == Use.STEERS or (use == Use.ESCAPES and not tensor.is_floating_point()):
        run.stop(_STEERED)
    run.note(_NOT_CHECKED)
    run.invented_a_value |= use > Use.SHOWN
    if tensor.dtype == torch.bool:
        return _filled(tensor, passing_answer)
    return _filled(tensor, 0 if facts.bounds is None else facts.bounds.low)


def compare(comparison: Callable[..., Any], passed: Any, *args: Any, **kwargs: Any) -> Any:
    """`allclose` and its like. Where a kernel's output is compared, it is taken to be right."""
    if not has_unknown_values((args, kwargs)):
        with memory.undisguised():
            args, kwargs = tree_map_only(torch.Tensor, read, (args, kwargs))
            return comparison(*args, **kwargs)
    # Exact equality is also how a wrapper asks whether it must launch again.
    if comparison.__name__ == "equal" and use_at(user_frame())[0] == Use.STEERS:
        recording.current().stop(_STEERED)
    return not_checked(passed)


def has_unknown_values(tree: Any) -> bool:
    with memory.undisguised():
        return any(isinstance(it, torch.Tensor) and shadows.facts_of(it).sample is None for it in tree_leaves(tree))


def not_checked(passed: Any) -> Any:
    run = recording.current()
    run.note(_NOT_CHECKED)
    run.invented_a_value = True
    return passed


def pin(draws: Iterable[Draw], steers: bool = True) -> None:
    """Python has seen the sample of these draws, so their other values may no longer fit the run."""
    run = recording.current()
    for draw in draws:
        draw.read_at = draw.read_at or user_line()
        if steers and draw not in run.draws_read:
            run.draws_read.append(draw)
            run.note("Python read values from a random tensor. It got one sample, which holds both ends of the range.")


def _filled(like: torch.Tensor, value: int) -> torch.Tensor:
    return torch.full((), value, dtype=like.dtype).expand(like.shape)
