"""Sampling in plain torch: sort each row in float64, and apply each filter's rule as it is written."""

import numpy as np
import torch
from torch import Tensor

from kernellib.ops.sampling._arguments import DrawOptions, DrawTensors, Numbers, RewriteOptions, RewriteTensors


def count_and_mass_above(values: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    """For each token, how many have a strictly larger value, and the sum of their `probs`."""
    descending, order = (-values).sort()
    count = torch.searchsorted(descending, -values)
    sums = torch.nn.functional.pad(probs.gather(-1, order).cumsum(-1), (1, 0))
    return count, sums.gather(-1, count)


def kept(values: Tensor, probs: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, order: str = "joint") -> Tensor:
    """Which tokens the filters keep. `values` gives the order, and the parameters are columns."""
    count, mass = count_and_mass_above(values, probs)
    by_top_k = (count < top_k) | (top_k <= 0)
    by_min_p = ~(probs < min_p * probs.amax(-1, keepdim=True))
    if order != "joint":
        before_top_p = by_top_k & by_min_p if order == "min_p_first" else by_top_k
        mass = mass / (probs * before_top_p).sum(-1, keepdim=True)
    by_top_p = ~((mass >= top_p) & (top_p < 1))
    return (by_top_k & by_top_p & by_min_p) | (count == 0)


def softmax(logits: Tensor, temperature: Tensor) -> Tensor:
    """At temperature 0, and in a row with a logit of +inf, the largest logits share all the mass."""
    top = logits.amax(-1, keepdim=True)
    scaled = torch.where(temperature > 0, (logits - top) / temperature.clamp(max=1e30), -torch.inf)
    return torch.where((logits == top) & (top > -torch.inf), 0, scaled).softmax(-1)


def draw(call: DrawTensors, options: DrawOptions, numbers: Numbers) -> None:
    temperature, top_k, top_p, min_p = _parameters(call, numbers)
    values, probs = _drawable(call.values, temperature, options.is_logits)
    weights = probs * kept(values, probs, top_k, top_p, min_p, options.order)
    greedy = torch.nn.functional.one_hot(values.argmax(-1), values.shape[-1]) * (probs > 0)
    ends = torch.where(temperature > 0, weights, greedy).cumsum(-1)
    rows = torch.arange(len(values), device=values.device) if call.indices is None else call.indices
    uniforms = _uniforms(call, numbers, options.batch_invariant).to(values.device)
    call.tokens.zero_()
    valid = torch.zeros_like(rows, dtype=torch.bool)
    for row, total in enumerate(ends[:, -1].tolist()):
        if total > 0:
            outputs = rows == row
            call.tokens[outputs] = torch.searchsorted(ends[row], (1 - uniforms[outputs]) * total).to(call.tokens)
            valid |= outputs
    if call.valid is not None:
        call.valid.copy_(valid)


def rewrite(call: RewriteTensors, options: RewriteOptions, numbers: Numbers) -> None:
    temperature, top_k, top_p, min_p = _parameters(call, numbers)
    if options.result == "softmax":
        call.output.copy_(softmax(call.values.detach().double(), temperature))
        return
    values, probs = _drawable(call.values, temperature, options.is_logits)
    keep = kept(values, probs, top_k, top_p, min_p)
    if options.result == "mask":
        call.output.copy_(values.where(keep, -torch.inf))
    else:
        probs = probs.where(keep, 0)
        call.output.copy_(probs / probs.sum(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny))


def _drawable(given: Tensor, temperature: Tensor, is_logits: bool) -> tuple[Tensor, Tensor]:
    """Return the values, with NaN and negative probabilities made impossible, and the probabilities."""
    nothing = -torch.inf if is_logits else 0
    values = given.detach().double().where(given > nothing, nothing).contiguous()
    if is_logits:
        return values, softmax(values, temperature).nan_to_num(0)
    # Probabilities of +inf share all the mass, as logits of +inf do.
    return values, torch.where(values.isinf().any(-1, keepdim=True), values.isinf(), values)


def _parameters(call: DrawTensors | RewriteTensors, numbers: Numbers) -> list[Tensor]:
    """Temperature, top-k, top-p and min-p as columns, rounded to fp32 as the kernels get them."""
    columns = [
        call.values.new_tensor([number], dtype=torch.float32) if tensor is None else tensor.detach().float()
        for tensor, number in zip(call[1:5], numbers, strict=False)
    ]
    return [column.double()[:, None] for column in columns]


def _uniforms(call: DrawTensors, numbers: Numbers, batch_invariant: bool) -> Tensor:
    seeds, offsets = (
        [word % 2**64 for word in ([number] if words is None else words.tolist())]
        for words, number in ((call.seed, numbers.seed_number), (call.offset, numbers.offset_number))
    )
    if len(seeds) == len(offsets) == 1:
        return torch.from_numpy(_stream(seeds[0], offsets[0], 0).random(len(call.tokens)))
    outputs = range(len(call.tokens))
    streams = (_stream(seeds[n % len(seeds)], offsets[n % len(offsets)], 0 if batch_invariant else n) for n in outputs)
    return torch.tensor([stream.random() for stream in streams], dtype=torch.float64)


def _stream(seed: int, offset: int, output: int) -> np.random.Generator:
    return np.random.Generator(np.random.Philox(key=seed, counter=(offset << 128) + (output << 64)))
