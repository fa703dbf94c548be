"""vLLM's sampler. Temperature, min-p, top-k, top-p and the draw become one call, on the logits as the model left them.

A draw's random numbers come from its request's seed and its position, as in vLLM's own Gumbel sampler. Those are the
same on every tensor-parallel rank, and no generator is involved, so every rank draws the same token.
"""

import functools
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
        return values.pop() if len(values) == 1 and not is_seeded else table.gpu.index_select(0, rows)

    temperature, top_k = setting(states.temperature), setting(states.top_k)
    min_p = None
    if is_seeded or _has_processors(sampler, requests):
        # This applies the temperature and min-p too, so that only the greedy rows still need theirs.
        batch = (rows, idx_mapping, requests, pos, input_ids, expanded_local_pos, seq_lens_upper_bound_np)
        logits = sampler.apply_sampling_params(logits, *batch, skip_top_k_top_p=True).float()
        temperature = temperature.sign() if isinstance(temperature, Tensor) else float(temperature > 0)
    else:
        min_p = setting(states.min_p)
    # Top-k 1 is a common way to ask for the best token. vLLM then takes the first of a tie, as we do at temperature 0.
    if type(top_k) is int:
        temperature = 0.0 if top_k == 1 else temperature
    elif 1 in states.top_k.np[requests]:
        temperature = temperature * (top_k != 1)
    tokens = sampling.sample(
        logits,
        temperature=temperature,
        top_k=None if type(top_k) is int and top_k >= states.vocab_size else top_k,
        top_p=setting(states.top_p),
        min_p=min_p,
        indices=_every_row(logits.shape[0], logits.device),
        seed=states.seeds.gpu.index_select(0, rows),
        offset=pos,
        filter_apply_order="min_p_first",
        batch_invariant=is_seeded,
    )
    assert isinstance(tokens, Tensor)
    return tokens, logits


@functools.cache
def _every_row(count: int, device: torch.device) -> Tensor:
    """Tokens get the dtype of `indices`, so these save the launch that would widen them to vLLM's int64."""
    return torch.arange(count, device=device)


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
    from vllm.v1.worker.gpu.sample.sampler import apply_top_k_top_p

    sampler, logits, *batch = arguments[:9]
    result = comparison.ours(*arguments, **keywords)
    states, rows, requests = sampler.sampling_states, batch[0], batch[2]
    processed = sampler.apply_sampling_params(logits, *batch, skip_top_k_top_p=True).float()
    top_k, top_p, _ = states.get_top_k_top_p(rows, requests, logits.shape[1])
    if top_k is not None:
        top_k = _with_ties(processed, top_k, states.top_k.np[requests])
    kept = apply_top_k_top_p(processed.clone(), top_k, top_p)
    lowest_kept = kept.masked_fill(kept.isneginf(), torch.inf).amin(1)
    is_greedy = states.temperature.gpu[rows] == 0
    note_tokens(comparison, result[0], processed, torch.where(is_greedy, processed.amax(1), lowest_kept))
    return result


def _with_ties(logits: Tensor, top_k: Tensor, on_host: np.ndarray) -> Tensor:
    """Each row's k, raised to cover the tokens that tie with the k-th.

    We keep those, and vLLM's Triton filter does not. They add to the mass of which top-p takes its share, so with the
    k as given the two cuts could lie a token apart, and the gap to that token can be of any size.
    """
    most = int(on_host[on_host < logits.shape[1]].max(initial=1))
    last = logits.topk(most).values.gather(1, top_k.long().clamp(max=most)[:, None] - 1)
    return torch.maximum(top_k, (logits >= last).sum(1, dtype=top_k.dtype))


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
                skip_top_k_top_p return_sampling_mask logprobs_mode use_fp64_gumbel apply_top_k_top_p""",
            f"{PACKAGE}.states": "temperature top_k top_p min_p seeds vocab_size any_explicit_seed get_top_k_top_p",
            f"{PACKAGE}.logit_bias": "use_logit_bias",
            f"{PACKAGE}.penalties": "use_penalty",
            f"{PACKAGE}.bad_words": "num_bad_words",
            f"{PACKAGE}.thinking_budget": "enabled use_thinking_budget",
        },
    ),
)
