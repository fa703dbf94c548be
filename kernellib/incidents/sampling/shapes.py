"""FlashInfer issue 1634: a `top_k` tensor of the wrong shape, read as one value for each row."""

from typing import Any

import torch
from torch import Tensor

from kernellib.ops import sampling
from kernellib.ops.sampling import _plans
from kernellib.ops.sampling._arguments import Numbers, RewriteOptions, RewriteTensors


def top_k_unchecked(probs: Tensor, top_k: Tensor) -> Tensor:
    """The buggy variant: the real kernels get the tensor's pointer, and nobody checks its shape.

    With fewer values than rows this reads past the tensor, so only the auditor should be given such a call.
    """
    call = RewriteTensors(probs, None, top_k.view(-1), None, None, torch.empty_like(probs))
    _plans.plan_rewrite(call, RewriteOptions(is_logits=False, result="renorm"))(*call, *Numbers(1.0, 0, 1.0, 0.0, 0, 0))
    return call.output


def scalar_tensor(rows: int) -> None:
    """A case for the auditor: `torch.tensor(50)` where 50 was meant."""
    top_k_unchecked(torch.empty(rows, 1000, device="cuda"), torch.tensor(50, dtype=torch.int32, device="cuda"))


def refusals(probs: Tensor) -> dict[str, str]:
    """What the public function says to each mistake."""
    top_k = probs.new_full((len(probs),), 50, dtype=torch.int32)
    right: dict[str, Any] = {"top_k": top_k, "top_p": 0.9}
    mistakes: dict[str, dict[str, Any]] = {
        "two columns": {"top_k": torch.stack([top_k, top_k], 1)},
        "a scalar tensor": {"top_k": top_k[0]},
        "a row too few": {"top_k": top_k[1:]},
        "a float tensor": {"top_k": top_k.float()},
        "a percentage": {"top_p": 90},
    }
    messages = {}
    for mistake, changes in mistakes.items():
        try:
            sampling.top_k_top_p_sampling_from_probs(probs, **right | changes)
        except ValueError as error:
            messages[mistake] = str(error)
        else:
            messages[mistake] = "accepted"
    return messages
