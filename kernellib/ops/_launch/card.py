"""The GPU that a plan is made for. It is the tensors' own, or the one that the stepper simulates for CPU tensors."""

from contextvars import ContextVar
from typing import Any

import torch

# `kernellib.stepping` sets this to the properties of the card that it simulates, under torch's names for them.
played_card: ContextVar[Any] = ContextVar("kernellib_played_card", default=None)


def planned_card(device: torch.device) -> Any:
    """Return the card's properties, or None if only the interpreter will run the plan, which may then use any tiles."""
    return torch.cuda.get_device_properties(device) if device.type == "cuda" else played_card.get()
