"""The public functions: FlashInfer's signatures, and one fused sampler."""

import torch
from torch import Tensor

from kernellib.ops.sampling._arguments import Parameter, RewriteOptions
from kernellib.ops.sampling._operations import Seed, draw, rewrite

Drawn = Tensor | tuple[Tensor, Tensor]

# Whether the rows hold logits.
PROBS, LOGITS = False, True
_ORDERS = ("top_k_first", "joint")
_RENORM = RewriteOptions(is_logits=False, result="renorm")
_MASK = RewriteOptions(is_logits=True, result="mask")
_SOFTMAX = RewriteOptions(is_logits=True, result="softmax")


def sample(
    logits: Tensor,
    *,
    temperature: Parameter | None = None,
    top_k: Parameter | None = None,
    top_p: Parameter | None = None,
    min_p: Parameter | None = None,
    indices: Tensor | None = None,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
    filter_apply_order: str = "top_k_first",
    batch_invariant: bool = False,
) -> Drawn:
    """Draw a token from each row, after temperature, top-k, top-p and min-p. Returns int32 [R].

    Args:
        logits: [R, V], fp32, fp16 or bf16. NaN and -inf are never drawn.
        temperature, top_k, top_p, min_p: each a number, a tensor [R], or None for no effect. Temperature 0 takes the
            first largest logit, and `top_k <= 0` is off. Ties at a cut are all kept.
        indices: [B], int32 or int64. Output i is a draw from row `indices[i]`, and the result has their dtype.
        generator: where the seed comes from if there is no `seed`; by default, the device's own.
        check_nan: raise ValueError if there is a NaN. This waits for the device.
        seed, offset: two ints, or two int64 or uint64 tensors of length 1 or B. `offset` is 0 if left out.
        return_valid: also return a bool for each output. It is False, and the token 0, if nothing could be drawn.
        filter_apply_order: "top_k_first" applies top-k, top-p and min-p in that order. "min_p_first" applies min-p,
            top-k and top-p, as vLLM does. "joint" applies each to the whole row, as SGLang does.
        batch_invariant: make a token depend only on its own row, parameters, seed and offset, and not on its place in
            the batch. Each output then needs a seed or an offset of its own.
    """
    _check_order(filter_apply_order, (*_ORDERS, "min_p_first"))
    return draw(
        logits,
        LOGITS,
        indices,
        generator,
        check_nan,
        seed,
        offset,
        return_valid,
        batch_invariant=batch_invariant,
        order=filter_apply_order,
        temperature=1.0 if temperature is None else temperature,
        top_k=0 if top_k is None else top_k,
        top_p=1.0 if top_p is None else top_p,
        min_p=0.0 if min_p is None else min_p,
    )


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """Draw from the softmax of each row. The arguments are those of `sample`; every call is `deterministic`."""
    return draw(logits, LOGITS, indices, generator, check_nan, seed, offset, batch_invariant=batch_invariant)


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
) -> Drawn:
    """Draw from each row of `probs` [R, V]. The other arguments are those of `sample`."""
    return draw(
        probs, PROBS, indices, generator, check_nan, seed, offset, return_valid, batch_invariant=batch_invariant
    )


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: Parameter,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
) -> Drawn:
    """Draw among the tokens that fewer than `top_k` others exceed. The other arguments are those of `sample`."""
    return draw(
        probs,
        PROBS,
        indices,
        generator,
        check_nan,
        seed,
        offset,
        return_valid,
        top_k=top_k,
        batch_invariant=batch_invariant,
    )


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: Parameter,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
) -> Drawn:
    """Draw among the tokens with less mass than `top_p` above them. The other arguments are those of `sample`."""
    return draw(
        probs,
        PROBS,
        indices,
        generator,
        check_nan,
        seed,
        offset,
        return_valid,
        top_p=top_p,
        batch_invariant=batch_invariant,
    )


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: Parameter,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
) -> Drawn:
    """Draw among the tokens with at least `min_p` of the largest probability. See `sample` for the rest."""
    return draw(
        probs,
        PROBS,
        indices,
        generator,
        check_nan,
        seed,
        offset,
        return_valid,
        min_p=min_p,
        batch_invariant=batch_invariant,
    )


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: Parameter,
    top_p: Parameter,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    return_valid: bool = False,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
) -> Drawn:
    """Draw among the tokens that both filters keep. See `sample` for the rest.

    With "top_k_first", `top_p` is a share of the mass that top-k keeps; with "joint", of the whole row. No kernel needs
    the bound `top_k_max`.
    """
    _check_order(filter_apply_order, _ORDERS)
    return draw(
        probs,
        PROBS,
        indices,
        generator,
        check_nan,
        seed,
        offset,
        return_valid,
        top_k=top_k,
        top_p=top_p,
        order=filter_apply_order,
        batch_invariant=batch_invariant,
    )


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Parameter,
    top_p: Parameter,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Seed = None,
    offset: Seed = None,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """`top_k_top_p_sampling_from_probs` on the softmax of each row, which is never written out."""
    _check_order(filter_apply_order, _ORDERS)
    return draw(
        logits,
        LOGITS,
        indices,
        generator,
        check_nan,
        seed,
        offset,
        top_k=top_k,
        top_p=top_p,
        order=filter_apply_order,
        batch_invariant=batch_invariant,
    )


def top_k_renorm_probs(probs: Tensor, top_k: Parameter, is_deterministic: bool = False) -> Tensor:
    """Zero what top-k drops, and divide the rest by their sum. The result has the dtype of `probs`."""
    return rewrite(probs, _RENORM, top_k=top_k)


def top_p_renorm_probs(probs: Tensor, top_p: Parameter, is_deterministic: bool = False) -> Tensor:
    """Zero what top-p drops, and divide the rest by their sum. The result is fp32."""
    return rewrite(probs, _RENORM, torch.float32, top_p=top_p)


def top_k_mask_logits(logits: Tensor, top_k: Parameter) -> Tensor:
    """A copy of `logits` with -inf for what top-k drops."""
    return rewrite(logits, _MASK, top_k=top_k)


def softmax(logits: Tensor, temperature: Parameter | None = None, enable_pdl: bool | None = None) -> Tensor:
    """The fp32 softmax of `logits / temperature`. At temperature 0 the largest logits share everything."""
    if enable_pdl:
        raise ValueError("enable_pdl is True, but softmax never overlaps the kernel before it; expected False or None")
    return rewrite(logits, _SOFTMAX, torch.float32, temperature=1.0 if temperature is None else temperature)


top_k_renorm_prob = top_k_renorm_probs
top_p_renorm_prob = top_p_renorm_probs


def _check_order(order: str, orders: tuple[str, ...]) -> None:
    if order not in orders:
        raise ValueError(f"filter_apply_order is {order!r}; expected {' or '.join(map(repr, orders))}")
