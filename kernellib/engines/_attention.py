"""What the two engines' attention over a block table has in common."""

from typing import Any

from torch import Tensor

from kernellib.engines._comparing import Comparison, Region, live_tokens

MAX_QUERY_TOKENS = 8


def check_is_decode(table: Tensor | None, query_tokens: int | None) -> None:
    """The kernel would refuse these calls too, but in terms of its arguments."""
    if table is None:
        raise ValueError("this attention has no paged cache")
    if query_tokens is not None and query_tokens > MAX_QUERY_TOKENS:
        raise ValueError(f"this is a prefill, with more than {MAX_QUERY_TOKENS} query tokens in a request")


def verify_attention(comparison: Comparison, arguments: Any, call: dict[str, Any], lengths: Tensor | None) -> Any:
    out = call.get("out")
    ours, theirs = comparison.run_both(arguments, call, [] if out is None else [Region(out)])
    outputs = [(*each.written, *_as_tuple(each.result))[0] for each in (ours, theirs)]
    assert lengths is not None
    live = live_tokens(len(outputs[0]), call["cu_seqlens_q"], lengths > 0)
    comparison.note_values("output", outputs[0], outputs[1], live)
    if call.get("return_softmax_lse"):
        comparison.note_values("log-sum-exp", ours.result[1].T, theirs.result[1].T, live)
    return ours.result


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)
