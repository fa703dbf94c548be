"""One token and twelve experts: a router small enough to follow by hand, with groups, a bias, a tie and padding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernellib.incidents.moe.models import Router
from kernellib.ops.moe._selection import PLACE_MASK
from kernellib.stepping import Recording

ROUTER = Router(experts=12, topk=3, scoring="sigmoid", groups=4, kept_groups=2)
LOGITS = (2.0, 0.0, -1.0, 1.0, 1.5, 1.0, 3.0, -2.0, -1.0, 0.0, 1.0, -1.0)
BIAS = (-0.1, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.2, 0.0)


def route(logits: Sequence[float] = LOGITS) -> tuple[Tensor, Tensor]:
    """A case for the stepper."""
    return ROUTER.route(torch.tensor([logits], device="cuda"), torch.tensor(BIAS, device="cuda"))


def by_hand() -> dict[str, Tensor]:
    """The reference's steps, with a row for each group."""
    steps = {"bias": BIAS, **ROUTER.steps(torch.tensor(LOGITS), torch.tensor(BIAS))}
    order = ("logits", "scores", "bias", "merits", "group_merits", "weights")
    return {name.replace("_", " "): torch.tensor(steps[name]).view(ROUTER.groups, -1) for name in order}


def turns_of(recording: Recording) -> list[dict[str, Any]]:
    """For each turn of the first row: the place within each thread that it offers, and the thread that wins."""
    offers, winners = (recording.values(name, at="won = ") for name in ("offer", "winner"))
    return [
        {"places": (offer[0].ravel() & PLACE_MASK.value).tolist(), "winner": winner[0].item() & PLACE_MASK.value}
        for offer, winner in zip(offers, winners, strict=True)
    ]


def took_the_slow_path(recording: Recording) -> bool:
    return any(step.function.name == "best_anywhere" for step in recording.steps)
