"""The tensors that grow with a server's load, as the overflow explorer sees them."""

from collections.abc import Mapping
from dataclasses import dataclass

PAGE_TOKENS = 16


@dataclass(frozen=True)
class Tensor:
    """An index picks one `unit`, such as a slot. A unit is a row of equal `parts`, such as heads."""

    label: str
    layout: str
    noun: str
    unit: str
    parts: str
    # The parts in a unit, and the elements in a part.
    models: Mapping[str, tuple[int, int]]
    itemsizes: Mapping[str, int]
    # Whether units may lie further apart than their size, and whether every layer keeps such a tensor.
    padded: bool = False
    layered: bool = False


def state_pool(heads: Mapping[str, int], itemsizes: Mapping[str, int], head_elements: int) -> Tensor:
    return Tensor(
        label="State pool",
        layout=f"A slot holds one request's state: {head_elements:,} elements for each head.",
        noun="pool",
        unit="slot",
        parts="heads",
        models={model: (count, head_elements) for model, count in heads.items()},
        itemsizes=itemsizes,
        padded=True,
        layered=True,
    )


# Each model's KV heads and head size, without tensor parallelism.
_KV_HEADS = {"Llama-3-8B": (8, 128), "Llama-2-7B": (32, 128), "Qwen3-235B-A22B": (4, 128), "gpt-oss-120b": (8, 64)}
KV_CACHE = Tensor(
    label="KV cache",
    layout=f"A page holds {PAGE_TOKENS} tokens: a row of every KV head for each key, then one for each value.",
    noun="cache",
    unit="page",
    parts="rows",
    models={model: (2 * PAGE_TOKENS, heads * size) for model, (heads, size) in _KV_HEADS.items()},
    itemsizes={"bfloat16": 2, "float8": 1},
    layered=True,
)

_EXPERTS = {"DeepSeek-V3": 256, "Qwen3-Next-80B-A3B": 512, "Qwen3-235B-A22B": 128, "Qwen1.5-MoE-A2.7B": 60}
ROUTER_LOGITS = Tensor(
    label="Router logits",
    layout="A row holds one token's logits: one for each expert.",
    noun="tensor",
    unit="row",
    parts="logits",
    models={model: (experts, 1) for model, experts in _EXPERTS.items()},
    itemsizes={"bfloat16": 2, "float32": 4},
)
