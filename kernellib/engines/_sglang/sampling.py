"""SGLang's sampler, from its softmax on. Every filter is measured against the whole row.

A seeded draw depends on its seed and its position alone. Any other takes its seed from the device's generator, as
FlashInfer's does, which SGLang seeds alike on every tensor-parallel rank.
"""

from typing import Any

import torch
from torch import Tensor

from kernellib.engines._comparing import Comparison, note_tokens
from kernellib.engines._sites import Site
from kernellib.ops import sampling

SAMPLER = "sglang.srt.layers.sampler"


def sample(sampler: Any, probs: Tensor, sampling_info: Any, positions: Tensor, simple_sampling_case: bool) -> Any:
    info = sampling_info
    if info.sampling_mask_batch_indices is not None:
        raise ValueError("sampling masks need the filtered probabilities, which we never write")
    is_seeded = info.sampling_seeds is not None
    if is_seeded or info.facts.need_min_p:
        # Only `sample` has all three filters. A seeded row always takes it, whatever the rest of the batch needs.
        tokens = sampling.sample(
            probs.log(),
            top_k=info.top_ks,
            top_p=info.top_ps,
            min_p=info.min_ps,
            seed=info.sampling_seeds,
            offset=positions.long() if is_seeded else None,
            filter_apply_order="joint",
            batch_invariant=is_seeded,
        )
    elif simple_sampling_case:
        tokens = sampling.sampling_from_probs(probs)
    else:
        tokens = sampling.top_k_top_p_sampling_from_probs(probs, info.top_ks, info.top_ps, filter_apply_order="joint")
    return tokens, None


def verify(comparison: Comparison, sampler: Any, probs: Tensor, sampling_info: Any, *others: Any, **named: Any) -> Any:
    from sglang.srt.layers.sampler import top_k_top_p_min_p_filter_sorted_probs_torch as apply_filters

    info = sampling_info
    result = comparison.ours(sampler, probs, info, *others, **named)
    kept = probs.sort(descending=True).values
    apply_filters(kept, info.top_ks, info.top_ps, info.min_ps, info.facts.need_min_p)
    note_tokens(comparison, result[0], probs.log(), kept.masked_fill(kept == 0, torch.inf).amin(1).log())
    return result


SITES = (
    Site(
        "sampling",
        (SAMPLER,),
        "Sampler._sample_from_probs",
        sample,
        verify,
        "self probs sampling_info positions simple_sampling_case",
        needs={
            SAMPLER: "top_k_top_p_min_p_filter_sorted_probs_torch",
            "sglang.srt.sampling.sampling_batch_info": """top_ks top_ps min_ps sampling_seeds facts need_min_p
                sampling_mask_batch_indices""",
        },
    ),
)
