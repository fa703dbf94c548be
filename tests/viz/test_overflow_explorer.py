from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernellib.limits import index_limit, wrap
from kernellib.viz.explorers._growing_tensors import KV_CACHE, ROUTER_LOGITS, state_pool
from kernellib.viz.explorers.overflow import Choice, explore_overflow, frame

POOL = state_pool({"mine": 32}, {"float32": 4}, 16384)
PADDED = Choice(POOL, "mine", "float32", padding=1)
CACHE = Choice(KV_CACHE, "Llama-3-8B", "bfloat16")
LOGITS = Choice(ROUTER_LOGITS, "DeepSeek-V3", "bfloat16")


@pytest.mark.parametrize(
    ("chosen", "index", "parts", "ending"),
    [
        (PADDED, 3970, (32, 0, 0), "32 bits still hold every offset."),
        (PADDED, 3971, (29, 3, 0), "8.59 GB before the pool."),
        (PADDED, 7943, (0, 25, 7), "in slot 0."),
        (PADDED, 7944, (0, 0, 32), "in slot 1, and nothing faults."),
        (PADDED, 8191, (0, 0, 32), "in slot 248, and nothing faults."),
        (CACHE, 65_535, (32, 0, 0), "32 bits still hold every offset."),
        (CACHE, 65_536, (0, 32, 0), "4.29 GB before the cache."),
        (CACHE, 131_071, (0, 32, 0), " 2 bytes before the cache."),
        (CACHE, 131_072, (0, 0, 32), "in page 0, and nothing faults."),
        (LOGITS, 8_388_607, (256, 0, 0), "32 bits still hold every offset."),
        (LOGITS, 8_388_608, (0, 256, 0), "4.29 GB before the tensor."),
        (Choice(ROUTER_LOGITS, "Qwen1.5-MoE-A2.7B", "float32"), 35_791_394, (8, 52, 0), "8.59 GB before the tensor."),
    ],
)
def test_where_an_index_lands(chosen, index, parts, ending):
    shown = frame(chosen, index)
    assert tuple(shown["parts"].values()) == parts
    assert shown["verdict"].endswith(ending)


@given(heads=st.integers(1, 9), elements=st.integers(1, 9), padding=st.integers(0, 3), step=st.integers(-1, 1))
def test_parts_that_straddle_a_limit_agree_with_every_element(heads, elements, padding, step):
    chosen = Choice(state_pool({"m": heads}, {"t": 1}, elements), "m", "t", padding)
    limit = index_limit((1, heads, elements), (chosen.stride, elements, 1), itemsize=1)
    assert chosen.first_failing == limit.first_failing
    for index in (2**31 // chosen.stride + step, 2**32 // chosen.stride + step):
        states = Counter()
        for head in range(heads):
            offsets = [index * chosen.stride + head * elements + n for n in range(elements)]
            landed = [*map(wrap, offsets)]
            states["right" if landed == offsets else "before" if min(landed) < 0 else "inside"] += 1
        assert Counter(frame(chosen, index)["parts"]) == states


def test_a_card_reaches_the_bug_from_the_byte_that_completes_the_slot():
    needed = 3972 * 540_672 * 4
    assert "can reach" in frame(Choice(POOL, "mine", "float32", 1, (needed + 0.5) / 1e9), 0)["reach"]
    assert "cannot reach" in frame(Choice(POOL, "mine", "float32", 1, (needed - 0.5) / 1e9), 0)["reach"]


def test_the_first_frame_needs_no_script_and_names_stay_text():
    name = "</script><b>mine</b>"
    html = explore_overflow({name: 32}, {"bf16": 2}, 16384, model=name, dtype="bf16", padding_heads=0)._repr_html_()
    assert "Slot 4,096: 32 of 32 heads go wrong" in html.partition("<script>")[0]
    assert "<b>mine" not in html
    assert html.count("</script>") == 1


@pytest.mark.parametrize(
    "wrong", [{"model": "other"}, {"dtype": "int8"}, {"padding_heads": -1}, {"layers": 0}, {"card_gigabytes": "80"}]
)
def test_a_bad_choice_is_named(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} is "):
        explore_overflow({"m": 32}, {"t": 2}, 16384, **{"model": "m", "dtype": "t", "padding_heads": 0} | wrong)
