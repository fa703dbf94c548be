"""Runs our kernel and the engine's on the same call, and measures how their results differ.

Nothing here waits for the device, so a comparison can be captured in a CUDA graph with the call itself.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernellib.engines._differences import differences


class Region(NamedTuple):
    """The part of a tensor that a call may write: all of it, or what `places` picks from its leading dimensions."""

    tensor: Tensor
    places: tuple[Tensor, ...] = ()

    def read(self) -> Tensor:
        return self.tensor[self.places] if self.places else self.tensor.clone()

    def write(self, values: Tensor) -> None:
        self.tensor[self.places] = values


class Outcome(NamedTuple):
    result: Any
    written: list[Tensor]  # What each region held afterwards.


class Comparison:
    def __init__(self, label: str, ours: Callable[..., Any], engine: Callable[..., Any]) -> None:
        self._label, self.ours, self.engine = label, ours, engine

    def run_both(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any], regions: Sequence[Region] = ()
    ) -> tuple[Outcome, Outcome]:
        """Our outcome and the engine's. Both start from the same memory, which ends as ours left it."""
        before = [region.read() for region in regions]
        ours = Outcome(self.ours(*arguments, **keywords), [region.read() for region in regions])
        for region, values in zip(regions, before, strict=True):
            region.write(values)
        theirs = Outcome(self.engine(*arguments, **keywords), [region.read() for region in regions])
        for region, values in zip(regions, ours.written, strict=True):
            region.write(values)
        return ours, theirs

    def note(self, quantity: str, by_row: Tensor, live: Tensor | None = None) -> None:
        differences.add(self._label, quantity, by_row, live)

    def note_values(self, quantity: str, ours: Tensor, theirs: Tensor, live: Tensor | None = None) -> None:
        """Each row's distance as a share of its larger norm. What the engine leaves NaN or infinite is left out."""
        defined = theirs.isfinite().flatten(1)
        ours, theirs = (each.flatten(1).float().masked_fill(~defined, 0) for each in (ours, theirs))
        size = torch.maximum(ours.norm(dim=1), theirs.norm(dim=1)).clamp(min=torch.finfo(torch.float32).tiny)
        # Equal rows agree even if their norm overflows, as that of a slot's stale contents may.
        self.note(quantity, ((ours - theirs).norm(dim=1) / size).masked_fill((ours == theirs).all(1), 0), live)


def slots_of(pool: Tensor, indices: Tensor) -> Region:
    """An index outside the pool is moved to its nearest end, so that a write for padding would be seen there."""
    return Region(pool, (indices.flatten().long().clamp(0, len(pool) - 1),))


def live_tokens(tokens: int, offsets: Tensor, live_requests: Tensor) -> Tensor:
    """Which rows belong to a live request, where request n has the rows from `offsets[n]` up to `offsets[n + 1]`."""
    rows = torch.arange(tokens, device=offsets.device)[:, None]
    return ((offsets[:-1] <= rows) & (rows < offsets[1:]) & live_requests).any(1)


def note_routes(comparison: Comparison, logits: Tensor, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> None:
    """Compare weights and ids in any order. Experts with equal logits count as the same, since either may win a tie."""

    def in_order(weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        ids = (ids.view(torch.int32) if ids.dtype == torch.uint32 else ids).long()
        chosen = logits.float().nan_to_num().gather(1, ids.clamp(0, logits.shape[1] - 1))
        return weights.masked_fill(ids < 0, 0).sort().values, chosen.masked_fill(ids < 0, -torch.inf).sort().values

    (our_weights, our_logits), (their_weights, their_logits) = in_order(*ours[:2]), in_order(*theirs[:2])
    is_padding = their_logits.isneginf().all(1)
    # A row of NaN, which a warm-up on unwritten memory can give, has no right answer.
    is_live = ~is_padding & ~logits.isnan().any(1)
    comparison.note_values("weights", our_weights, their_weights, is_live)
    is_shared = (our_logits[:, :, None] == their_logits[:, None, :]).any(2)
    comparison.note("experts", (~is_shared).float().mean(1), is_live)
    comparison.note("padding", (our_logits.isneginf().all(1) != is_padding).float())


def note_tokens(comparison: Comparison, tokens: Tensor, logits: Tensor, lowest_kept: Tensor) -> None:
    """Two random draws cannot be equal. So measure how far our token's logit is below all that the engine keeps."""
    drawn = logits.gather(1, tokens.long()[:, None])[:, 0].float()
    comparison.note("tokens", (lowest_kept - drawn).clamp(min=0), lowest_kept.isfinite())
