"""The overflow explorer: drag a slot, and see where its offset lands in 32 and in 64 bits."""

from collections.abc import Mapping
from typing import Any

from kernellib.limits import wrap
from kernellib.viz.explorer import Fragment, render

CARDS = {"L4, 24 GB": 24, "L40S, 48 GB": 48, "H100, 80 GB": 80, "H200, 141 GB": 141}
LIMIT = 2**31
# The address line runs from -2**31 to a little past 2**32, where offsets land in the pool again.
LINE_END = 5 * 2**30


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
    """`models` has each one's heads. It opens at the first slot that fails, which also shows without scripts."""
    if not isinstance(card_gigabytes, int | float) or card_gigabytes <= 0 or layers < 1:
        raise ValueError(f"{card_gigabytes=} and {layers=}; expected a positive number of GB, and at least one layer")
    heads = models[model]
    stride = (heads + padding_heads) * head_elements
    cards = CARDS if card_gigabytes in CARDS.values() else CARDS | {f"{card_gigabytes:g} GB": card_gigabytes}
    slot = _first_failing(heads * head_elements, stride)
    opening = frame(heads, head_elements, stride, itemsizes[dtype], int(card_gigabytes * 1e9) // layers, slot)
    return render(
        "overflow_explorer.html",
        opening["verdict"],
        data={"headElements": head_elements, "lineEnd": LINE_END},
        models=models,
        itemsizes=itemsizes,
        cards=cards,
        chosen={"model": model, "dtype": dtype, "padding": padding_heads, "card": card_gigabytes, "layers": layers},
        slot=slot,
        last_slot=LINE_END // stride - 1,
        ticks={_percent(at): text for at, text in [(-LIMIT, "-2³¹"), (0, "0"), (LIMIT, "2³¹"), (2 * LIMIT, "2³²")]},
        zero=_percent(0),
        frame=opening,
    )


def frame(heads: int, head_elements: int, stride: int, itemsize: int, pool_bytes: int, slot: int) -> dict[str, Any]:
    """Everything that changes with the controls. The template's script computes the same, with BigInt."""
    first = slot * stride
    last = first + heads * head_elements - 1
    starts = range(first, last, head_elements)
    states = ["right" if start < LIMIT else "before" if wrap(start) < 0 else "inside" for start in starts]
    wrong = heads - states.count("right")
    if not wrong:
        verdict = f"Slot {slot:,} is right: 32 bits still hold every offset."
    else:
        place = f"{_gigabytes(-wrap(last) * itemsize)} before the pool"
        if wrap(last) >= 0:
            place = f"in slot {wrap(last) // stride:,}{'' if 'before' in states else ', and nothing faults'}"
        verdict = f"Slot {slot:,}: {wrong} of {heads} heads go wrong. The last lands {place}."
    capacity = pool_bytes // (stride * itemsize)
    failing = _first_failing(heads * head_elements, stride)
    reach = (
        f"This card {'can' if capacity > failing else 'cannot'} reach the bug: it has room for {capacity:,} slots a "
        f"layer, and slot {failing:,} needs a pool of {_gigabytes((failing + 1) * stride * itemsize)}."
    )
    return {
        "verdict": verdict,
        "reach": reach,
        "product": f"{slot:,} * {stride:,}",
        "first64": f"{first:,}",
        "first32": f"{wrap(first):,}",
        "last64": f"{last:,}",
        "last32": f"{wrap(last):,}",
        "heads": states,
        "intended": _percent(last),
        "landed": _percent(wrap(last)),
        "pool": _percent(min(capacity * stride, LINE_END) - LIMIT),
    }


def _first_failing(used_elements: int, stride: int) -> int:
    return max(0, (LIMIT - used_elements) // stride + 1)


def _gigabytes(n_bytes: int) -> str:
    hundredths = (n_bytes + 5_000_000) // 10_000_000
    return f"{hundredths // 100}.{hundredths % 100:02} GB"


def _percent(offset: int) -> str:
    return f"{(offset + LIMIT) * 10_000 // (LINE_END + LIMIT) / 100:g}%"
