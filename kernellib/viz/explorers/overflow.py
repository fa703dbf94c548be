"""The overflow explorer: drag a slot, a page or a row, and see where its offset lands in 32 and in 64 bits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernellib.limits import wrap
from kernellib.viz.explorers._growing_tensors import KV_CACHE, ROUTER_LOGITS, Tensor, state_pool
from kernellib.viz.fragments import Fragment, render

CARDS = {"L4, 24 GB": 24, "L40S, 48 GB": 48, "H100, 80 GB": 80, "H200, 141 GB": 141}
LIMIT = 2**31
# The address line runs from -2**31 to a little past 2**32, where offsets land in the tensor again.
LINE_END = 5 * 2**30
# The most padding, and the most layers, that the controls take.
MOST = 4096


@dataclass(frozen=True)
class Choice:
    """What the controls say, apart from the index."""

    tensor: Tensor
    model: str
    dtype: str
    padding: int = 0
    card_gigabytes: float = 80
    layers: int = 1

    @property
    def stride(self) -> int:
        parts, part_elements = self.tensor.models[self.model]
        return (parts + self.padding) * part_elements

    @property
    def first_failing(self) -> int:
        return (LIMIT - math.prod(self.tensor.models[self.model])) // self.stride + 1


def explore_overflow(
    models: Mapping[str, int],
    itemsizes: Mapping[str, int],
    head_elements: int,
    *,
    model: str,
    dtype: str,
    padding_heads: int,
    card_gigabytes: float = 80,
    layers: int = 1,
) -> Fragment:
    """Opens on a state pool, of which `models` has each one's heads. A KV cache and a router's logits are a click away.

    The first frame is at the first slot that fails, and also shows without scripts.
    """
    pool = state_pool(models, itemsizes, head_elements)
    chosen = Choice(pool, model, dtype, padding_heads, card_gigabytes, layers)
    _check(chosen)
    tensors = [pool, KV_CACHE, ROUTER_LOGITS]
    opening = frame(chosen, chosen.first_failing)
    return render(
        "overflow_explorer.html",
        opening["verdict"],
        # JSON objects lose their order, so the choices travel as pairs.
        data={
            "lineEnd": LINE_END,
            "tensors": [
                vars(tensor) | {"models": [*tensor.models.items()], "itemsizes": [*tensor.itemsizes.items()]}
                for tensor in tensors
            ],
        },
        tensors=tensors,
        cards=CARDS if card_gigabytes in CARDS.values() else CARDS | {f"{card_gigabytes:g} GB": card_gigabytes},
        chosen=chosen,
        most=MOST,
        last_index=LINE_END // chosen.stride - 1,
        ticks={_percent(at): text for at, text in [(-LIMIT, "-2³¹"), (0, "0"), (LIMIT, "2³¹"), (2 * LIMIT, "2³²")]},
        zero=_percent(0),
        frame=opening,
    )


def frame(chosen: Choice, index: int) -> dict[str, Any]:
    """Everything that changes with the controls. The template's script computes the same, with BigInt."""
    tensor, stride, failing = chosen.tensor, chosen.stride, chosen.first_failing
    (parts, part_elements), itemsize = tensor.models[chosen.model], tensor.itemsizes[chosen.dtype]
    unit, noun = tensor.unit, tensor.noun
    first = index * stride
    last = first + parts * part_elements - 1
    # A part is right if all of it is, and inside the tensor again once all of it has gone right round.
    right = min(max((LIMIT - first) // part_elements, 0), parts)
    inside = min(max((last + 1 - 2 * LIMIT) // part_elements, 0), parts)
    if right == parts:
        verdict = f"{unit.capitalize()} {index:,} is right: 32 bits still hold every offset."
    else:
        place = f"{_size(-wrap(last) * itemsize)} before the {noun}"
        if wrap(last) >= 0:
            place = f"in {unit} {wrap(last) // stride:,}{', and nothing faults' if inside == parts else ''}"
        verdict = f"{unit.capitalize()} {index:,}: {parts - right} of {parts} {tensor.parts} go wrong."
        verdict += f" The last lands {place}."
    capacity = int(chosen.card_gigabytes * 1e9) // chosen.layers // (stride * itemsize)
    return {
        "verdict": verdict,
        "reach": f"This card {'can' if capacity > failing else 'cannot'} reach the bug: it has room for {capacity:,} "
        f"{unit}s{' a layer' if tensor.layered else ''}, and {unit} {failing:,} needs a {noun} of "
        f"{_size((failing + 1) * stride * itemsize)}.",
        "layout": tensor.layout,
        "unit": unit.capitalize(),
        "filled": f"a {noun} that fills the card",
        "key": f"The {unit}'s {tensor.parts}, in 32 bits:",
        "right": f"{right} right",
        "before": f"{parts - right - inside} before the {noun}",
        "inside": f"{inside} in another {unit}",
        "product": f"{index:,} * {stride:,}",
        "first64": f"{first:,}",
        "first32": f"{wrap(first):,}",
        "last64": f"{last:,}",
        "last32": f"{wrap(last):,}",
        "parts": {"right": right, "before": parts - right - inside, "inside": inside},
        "intended": _percent(last),
        "landed": _percent(wrap(last)),
        "extent": _percent(min(capacity * stride, LINE_END) - LIMIT),
    }


def _check(chosen: Choice) -> None:
    pool, card = chosen.tensor, chosen.card_gigabytes
    for name, value, known in [("model", chosen.model, pool.models), ("dtype", chosen.dtype, pool.itemsizes)]:
        if value not in known:
            raise ValueError(f"{name} is {value!r}; expected one of {', '.join(known)}")
    for name, count, least in [("padding_heads", chosen.padding, 0), ("layers", chosen.layers, 1)]:
        if not (isinstance(count, int) and least <= count <= MOST):
            raise ValueError(f"{name} is {count!r}; expected a whole number from {least} to {MOST:,}")
    if not (isinstance(card, int | float) and 0 < card < math.inf):
        raise ValueError(f"card_gigabytes is {card!r}; expected a positive number of GB")
    for model, (heads, elements) in pool.models.items():
        if not (heads > 0 and 0 < heads * elements <= LIMIT):
            raise ValueError(f"{model} has {heads:,} heads of {elements:,} elements; expected 1 to 2**31 in a slot")


def _size(n_bytes: int) -> str:
    if n_bytes < 10**7:
        return f"{n_bytes:,} bytes"
    hundredths = (n_bytes + 5_000_000) // 10_000_000
    return f"{hundredths // 100}.{hundredths % 100:02} GB"


def _percent(offset: int) -> str:
    return f"{(offset + LIMIT) * 10_000 // (LINE_END + LIMIT) / 100:g}%"
