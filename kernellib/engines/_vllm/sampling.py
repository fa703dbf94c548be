"""vLLM's sampler. Temperature, min-p, top-k, top-p and the draw become one call, on the logits as the model left them.

A draw's random numbers come from its request's seed and its position, as in vLLM's own Gumbel sampler. Those are the
same on every tensor-parallel rank, and no generator is involved, so every rank draws the same token.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernellib.engines._comparing import Comparison, note_tokens
from kernellib.engines._sites import Site
from kernellib.ops import sampling

PACKAGE = "vllm.v1.worker.gpu.sample"
PARAMETERS = """self logits expanded_idx_mapping idx_mapping idx_mapping_np pos input_ids expanded_local_pos
    seq_lens_upper_bound_np return_logprobs"""
BUILT_IN_PROCESSORS = 3


def sample(
    sampler: Any,
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    idx_mapping: Tensor,
    idx_mapping_np: np.ndarray,
    pos: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    seq_lens_upper_bound_np: np.ndarray,
    return_logprobs: bool = False,
) -> tuple[Tensor, Tensor]:
    _check_is_served(sampler, return_logprobs)
    states, rows, requests = sampler.sampling_states, expanded_idx_mapping, idx_mapping_np
    is_seeded = states.any_explicit_seed(requests)

    def setting(table: Any) -> Any:
        """A number where all requests agree, which saves a launch. A seeded draw may not depend on whether they do."""
        values = set(table.np[requests].tolist())
        return values.pop() if len(values) == 1 and not is_seeded else table.gpu[rows]

    temperature, top_k = setting(states.temperature), setting(states.top_k)
    min_p = None
    if is_seeded or _has_processors(sampler, requests):
        # This applies the temperature and min-p too, so that only the greedy rows still need theirs.
        batch = (rows, idx_mapping, requests, pos, input_ids, expanded_local_pos, seq_lens_upper_bound_np)
        logits = sampler.apply_sampling_params(logits, *batch, skip_top_k_top_p=True).float()
        temperature = temperature.sign() if isinstance(temperature, Tensor) else float(temperature > 0)
    else:
        min_p = setting(states.min_p)
    tokens = sampling.sample(
        logits,
        temperature=temperature,
        top_k=None if type(top_k) is int and top_k >= states.vocab_size else top_k,
        top_p=setting(states.top_p),
        min_p=min_p,
        seed=states.seeds.gpu[rows],
        offset=pos,
        filter_apply_order="min_p_first",
        batch_invariant=is_seeded,
    )
    assert isinstance(tokens, Tensor)
    return tokens.long(), logits


def _check_is_served(sampler: Any, return_logprobs: bool) -> None:
    if type(sampler).__module__ != f"{PACKAGE}.sampler":
        raise ValueError(f"{type(sampler).__name__} may draw in a way of its own")
    if sampler.return_sampling_mask or (return_logprobs and sampler.logprobs_mode.startswith("processed")):
        raise ValueError(
            "sampling masks and processed log-probabilities need the filtered logits, which we never write"
        )
    if sampler.use_fp64_gumbel:
        raise ValueError("use_fp64_gumbel asks for noise in fp64, and ours is fp32")


def _has_processors(sampler: Any, requests: np.ndarray) -> bool:
    """Whether a bias, a penalty, a bad word, a thinking budget or a custom processor may change a request's logits."""
    if len(sampler.logits_processors) != BUILT_IN_PROCESSORS:
        return True
    bias, penalties, bad_words = sampler.logits_processors
    budget = sampler.thinking_budget_state
    flags = [bias.use_logit_bias, penalties.use_penalty, bad_words.num_bad_words.np]
    return any(each[requests].any() for each in ([*flags, budget.use_thinking_budget] if budget.enabled else flags))


def verify(comparison: Comparison, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    sampler, logits, *batch = arguments[:9]
    result = comparison.ours(*arguments, **keywords)
    states, rows, requests = sampler.sampling_states, batch[0], batch[2]
    processed = sampler.apply_sampling_params(logits, *batch, skip_top_k_top_p=True).float()
    kept = states.apply_top_k_top_p(processed.clone(), rows, requests)
    lowest_kept = kept.masked_fill(kept.isneginf(), torch.inf).amin(1)
    is_greedy = states.temperature.gpu[rows] == 0
    note_tokens(comparison, result[0], processed, torch.where(is_greedy, processed.amax(1), lowest_kept))
    return result


SITES = (
    Site(
        "sampling",
        (f"{PACKAGE}.sampler",),
        "Sampler.sample",
        sample,
        verify,
        PARAMETERS,
        needs={
            f"{PACKAGE}.sampler": """sampling_states logits_processors thinking_budget_state apply_sampling_params
                skip_top_k_top_p return_sampling_mask logprobs_mode use_fp64_gumbel""",
            f"{PACKAGE}.states": "temperature top_k top_p min_p seeds vocab_size any_explicit_seed apply_top_k_top_p",
            f"{PACKAGE}.logit_bias": "use_logit_bias",
            f"{PACKAGE}.penalties": "use_penalty",
            f"{PACKAGE}.bad_words": "num_bad_words",
            f"{PACKAGE}.thinking_budget": "enabled use_thinking_budget",
        },
    ),
)
