"""A real model's keys and values, stored so that the notebook needs no model. Running this module records them."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kernellib.incidents.turboquant.accuracy import CACHES, read_back, relative_errors
from kernellib.stored import NOTEBOOKS

# By Hugging Face, under Apache-2.0. It has 30 layers, each with 9 query heads and 3 KV heads of 64.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = """The town stands where the river meets the sea, and for three hundred years its people have lived by the tide.
Twice a day the water leaves the harbour, and the boats settle on the mud until it returns. The fishermen go out on the
ebb and come home on the flood, so their working day starts about fifty minutes later than it did the day before.

The tide is caused by the moon, which pulls harder on the near side of the earth than on the far side. The sun does the
same, but less than half as strongly, because it is so much further away. When the two are in line, at new moon and at
full moon, their effects add up, and the water rises higher and falls lower than usual. A week later they work against
each other, and the difference between high and low water is small.

In the winter of the great storm, a high tide and a north wind came on the same night. The sea broke through the wall
behind the church, and by morning the lower streets were under water. Nobody was drowned, because the harbour master had
read his tables, looked at the sky, and knocked on every door before midnight. The new wall is two metres higher than
the old one, and his name is cut into the first stone. Children still learn to read the tables at school, and every
house in the lower streets keeps a copy beside the door."""
FILE = NOTEBOOKS / "data" / "real_cache.npz"
# The file keeps one KV head of each of these layers, and the queries of the last tokens.
LAYERS = (0, 4, 8, 12, 17, 21, 25, 29)
TOKENS, QUERY_TOKENS = 256, 16


class RealCache(NamedTuple):
    queries: Tensor  # [layers, the heads of a group, QUERY_TOKENS, D]
    keys: Tensor  # [layers, 1, TOKENS, D], after the rotary embedding, as a cache holds them.
    values: Tensor
    # For each kind of cache, how often the model's likeliest next token stays the same when every layer uses it.
    same_token: dict[str, float]

    def errors(self, cache: str) -> dict[str, Tensor]:
        """For each layer, the relative errors of the keys, the values and the attention's output."""
        exact = (self.keys, self.values)
        kept = read_back(cache, *exact)
        causal = torch.ones(QUERY_TOKENS, TOKENS, dtype=torch.bool).tril(TOKENS - QUERY_TOKENS)
        outputs = [scaled_dot_product_attention(self.queries, *each, causal, enable_gqa=True) for each in (kept, exact)]
        return relative_errors((*kept, outputs[0]), (*exact, outputs[1]))


def load() -> RealCache:
    with np.load(FILE) as stored:
        queries, keys, values = (torch.from_numpy(stored[name]).float() for name in ("queries", "keys", "values"))
        same_token = dict(zip(stored["caches"].tolist(), stored["same_token"].tolist(), strict=True))
    return RealCache(queries, keys, values, same_token)


@torch.no_grad()
def record() -> None:
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    samples = []

    def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, kind: str, **__: Any) -> Any:
        if kind != "exact":
            key, value = read_back(kind, key, value)
        elif layer.layer_idx in LAYERS:
            samples.append((query[0, : layer.num_key_value_groups, -QUERY_TOKENS:], key[0, :1], value[0, :1]))
        return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2), None

    AttentionInterface.register("through_a_cache", attend)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="through_a_cache")
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[:, :TOKENS]
    exact, *others = (model(tokens, kind=kind).logits.argmax(-1) for kind in ("exact", *CACHES))
    queries, keys, values = (torch.stack(each).half().numpy() for each in zip(*samples, strict=True))
    np.savez_compressed(
        FILE,
        model=MODEL,
        queries=queries,
        keys=keys,
        values=values,
        caches=CACHES,
        same_token=[float((each == exact).float().mean()) for each in others],
    )


if __name__ == "__main__":
    record()
