"""SGLang's own loader and classes, with the plugin in verify mode. Its Triton kernels run in the interpreter."""

import importlib
import sys
from unittest.mock import MagicMock, patch

import pytest
import torch
import triton.language as tl
from sglang.srt import plugins

from kernellib import engines
from tests.engines.real.inputs import causal_attention, changed_slots, gdn_inputs, int32, packed, peaked_logits


@pytest.fixture(scope="module", autouse=True)
def _plugin():
    """As in a server, the plugin is loaded before the modules that it changes."""
    plugins.load_plugins()


def layers(name):
    return importlib.import_module(f"sglang.srt.layers.{name}")


def gdn_kernel(**options):
    return layers("attention.linear.kernels.gdn_triton").TritonGDNKernel(**options)


def test_packed_gdn_uses_slot_0_and_skips_padding(agreement, monkeypatch):
    # The interpreter patches `tl`, and would miss this copy of its function.
    monkeypatch.setattr("sglang.kernels.ops.attention.fla.fused_recurrent.exp", lambda x: tl.exp(x))
    vectors, gates, pool = gdn_inputs(3)
    before, sizes = pool.clone(), {"scale": 0.25, "num_v_heads": 2, "head_v_dim": 16}
    output = gdn_kernel().packed_decode(
        packed(vectors), **gates | sizes, ssm_states=pool, cache_indices=int32([0, 4, -1])
    )
    assert changed_slots(pool, before) == [0, 4]
    assert output.shape == (1, 3, 2, 16)
    assert not output[0, 2].any()
    agreement("gdn:fused_recurrent_gated_delta_rule_packed_decode")


def verify_drafts(**changes):
    """Two requests of three tokens, and one that pads the batch."""
    vectors, gates, pool = gdn_inputs(9)
    before, buffer = pool.clone(), torch.zeros(5, 4, 2, 16, 16)
    call = {
        "ssm_states": pool,
        "cache_indices": int32([0, 4, -1]),
        "query_start_loc": int32([0, 3, 6, 6]),
        "intermediate_states_buffer": buffer,
        "intermediate_state_indices": int32([3, 1, 2, 0]),
        "cache_steps": 3,
        "retrieve_parent_token": None,
    }
    output = gdn_kernel().target_verify(**vectors | gates | call | changes, stable_rows=False)
    assert output.shape == (1, 9, 2, 16)
    assert changed_slots(pool, before) == []
    assert changed_slots(buffer, 0) == [1, 3]


def test_a_chain_of_drafts(agreement):
    verify_drafts()
    agreement("gdn:TritonGDNKernel.target_verify")


def test_a_tree_of_drafts_stays_with_sglang():
    verify_drafts(retrieve_parent_token=int32([[0, 0, 0]] * 3))
    (reason,) = engines.report()["gdn:TritonGDNKernel.target_verify"]["declined"]
    assert "tree" in reason


@pytest.mark.parametrize("has_out", [False, True])
def test_attention(agreement, monkeypatch, has_out):
    def flash_attention(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, softmax_scale, out, **others):
        return causal_attention(q, k_cache, v_cache, page_table, cache_seqlens, cu_seqlens_q, softmax_scale, out)

    # The back end imports this compiled package, which decode does not use.
    monkeypatch.setitem(sys.modules, "sgl_kernel", MagicMock())
    backend = object.__new__(layers("attention.flashattention_backend").FlashAttentionBackend)
    backend._fa_kernels = {3: (None, flash_attention)}
    q, (keys, values) = torch.randn(2, 2, 64).half(), torch.randn(2, 12, 1, 1, 64).half()
    call = {
        "q": q,
        "k_cache": keys,
        "v_cache": values,
        "page_table": torch.randperm(12).int().view(2, 6),
        "cache_seqlens": int32([6, 3]),
        "cu_seqlens_q": int32([0, 1, 2]),
        "max_seqlen_q": 1,
        "softmax_scale": 0.125,
        "causal": True,
        "window_size": (-1, -1),
        "softcap": 0.0,
        "return_softmax_lse": False,
        "num_splits": 0,
        "out": torch.zeros_like(q) if has_out else None,
        "scheduler_metadata": None,
        "ver": 3,
    }
    output = backend.flash_attn_with_kvcache(**call)
    assert output.any()
    assert output is call["out"] or not has_out
    agreement("paged_decode:FlashAttentionBackend.flash_attn_with_kvcache")
    backend.flash_attn_with_kvcache(**call, qv=q)
    site = engines.report()["paged_decode:FlashAttentionBackend.flash_attn_with_kvcache"]
    assert site["declined"] == {"qv is not supported": 1}


def draw(probs, top_k=2**30, top_p=1.0, min_p=0.0, seeds=None):
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo, SamplingFacts

    rows, vocabulary = probs.shape
    info = SamplingBatchInfo(
        vocabulary,
        "cpu",
        top_ks=int32([top_k] * rows),
        top_ps=torch.full((rows,), top_p),
        min_ps=torch.full((rows,), min_p),
        sampling_seeds=seeds and torch.tensor(seeds),
        facts=SamplingFacts.from_top_ks(top_k, top_k, need_top_p=top_p < 1, need_min_p=min_p > 0),
    )
    sampler = object.__new__(layers("sampler").Sampler)
    tokens, mask = sampler._sample_from_probs(probs, info, torch.full((rows,), 5), not info.facts.truncates)
    assert mask is None
    assert tokens.dtype == torch.int32
    return tokens.tolist()


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ({}, {0, 1, 2, 3}),
        # Measured against what top-k keeps, this p would leave two tokens.
        ({"top_k": 3, "top_p": 0.75}, {0, 1, 2}),
        ({"top_k": 3, "top_p": 0.75, "min_p": 0.1}, {0, 1, 2}),
        ({"top_p": 0.95, "min_p": 0.6}, {0, 1}),
        ({"top_k": 2, "seeds": list(range(200))}, {0, 1}),
    ],
)
def test_the_filters_apply_jointly(agreement, filters, kept):
    torch.manual_seed(0)
    assert set(draw(torch.tensor([[0.4, 0.3, 0.2, 0.1]]).repeat(200, 1), **filters)) == kept
    agreement("sampling:Sampler._sample_from_probs", limit=0)


def test_ranks_that_are_seeded_alike_draw_alike():
    probs, draws = torch.full((8, 100), 0.01), []
    for _ in range(2):
        torch.manual_seed(0)
        draws += [draw(probs, top_p=0.9), draw(probs, top_p=0.9)]
    assert draws[0] == draws[2] != draws[1] == draws[3]


def test_a_seeded_request_does_not_depend_on_its_batch():
    probs = torch.full((3, 1000), 0.001)
    assert draw(probs, seeds=[1, 2, 3])[2] == draw(probs[:1], seeds=[3])[0]


@pytest.mark.parametrize("name", ["fused_topk", "grouped_topk", "biased_grouped_topk"])
def test_routing_with_padded_rows(agreement, name):
    topk, logits = layers("moe.topk"), peaked_logits(4, 16)
    groups = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
    scaled = groups | {"routed_scaling_factor": 2.5, "apply_routed_scaling_factor_on_output": True}
    options = {
        "fused_topk": {},
        "grouped_topk": scaled,
        "biased_grouped_topk": scaled | {"correction_bias": torch.linspace(0, 0.1, 16), "scoring_func": "sigmoid"},
    }[name]

    def topk_softmax(weights, ids, gating_output, renormalize):
        weights[:], ids[:] = topk.fused_topk_torch_native(gating_output, gating_output, ids.shape[1], renormalize)

    # SGLang masks padded rows only on a GPU, by a function that also takes CPU tensors.
    post_process = topk._post_process_topk_ids

    def post_process_as_on_a_gpu(**call):
        with patch.object(topk, "_is_cuda", True):
            return post_process(**call)

    with (
        patch.object(topk, "topk_softmax", topk_softmax, create=True),
        patch.object(topk, "_post_process_topk_ids", post_process_as_on_a_gpu),
    ):
        routed = topk.select_experts(
            logits, logits, topk.TopKConfig(2, **options), num_token_non_padded=torch.tensor(3)
        )
    assert (routed.topk_ids[:3] >= 0).all()
    assert routed.topk_ids[3].tolist() == [-1, -1]
    agreement(f"moe:{name}", limit=1e-6)


def test_fused_shared_experts_stay_with_sglang():
    logits = peaked_logits(4, 16)
    _, ids = layers("moe.topk").grouped_topk(logits, logits, 3, True, 4, 2, num_fused_shared_experts=1)
    assert ids[:, -1].tolist() == [16] * 4
    (reason,) = engines.report()["moe:grouped_topk"]["declined"]
    assert "shared experts" in reason
