"""vLLM's own loader and classes, with the plugin in verify mode. Its Triton kernels run in the interpreter."""

import importlib
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import triton.language as tl
from vllm import SamplingParams, envs, forward_context, plugins
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.router import fused_topk_bias_router, fused_topk_router, grouped_topk_router
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn_layer
from vllm.third_party.flash_linear_attention.ops import fused_recurrent
from vllm.v1.attention.backends import flash_attn, turboquant_attn
from vllm.v1.sample.ops import topk_topp_sampler, topk_topp_triton
from vllm.v1.worker.gpu import buffer_utils
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from kernellib import engines
from kernellib.ops import sampling
from tests.engines.real.inputs import causal_attention, changed_slots, gdn_inputs, int32, packed, peaked_logits

VOCABULARY = 300


def flash_attention(q, k, v, block_table, seqused_k, cu_seqlens_q, softmax_scale, out, **others):
    return causal_attention(q, k, v, block_table, seqused_k, cu_seqlens_q, softmax_scale, out)


def cuda_router(scoring):
    """vLLM's grouped router is in torch, and with one group it does what its CUDA routers do."""
    in_torch = grouped_topk_router.grouped_topk

    def route(weights, ids, numbers, logits, renormalize, bias=None, scale=1.0, is_padding=None):
        results = in_torch(logits, logits, ids.shape[1], renormalize, 1, 1, scoring, scale, bias, is_padding)
        weights[:], ids[:] = results

    return route


@pytest.fixture(scope="module", autouse=True)
def _plugin():
    """Only what needs a GPU is replaced. Then vLLM finds the plugin by its entry point."""
    flash_attn.flash_attn_varlen_func = flash_attention
    fused_topk_router.ops.topk_softmax, fused_topk_router.ops.topk_sigmoid = map(cuda_router, ("softmax", "sigmoid"))
    buffer_utils.UvaBuffer = buffer_utils.NonUvaBuffer = importlib.import_module(
        "vllm.v1.worker.cpu.buffer_utils"
    ).UvaBuffer
    topk_topp_sampler.HAS_TRITON = False
    # The interpreter patches `tl`, and would miss this copy of its function.
    fused_recurrent.exp = lambda x: tl.exp(x)
    plugins.load_general_plugins()
    with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
        yield


def test_packed_gdn_leaves_slot_0_alone(agreement):
    vectors, gates, pool = gdn_inputs(3)
    before, out = pool.clone(), torch.ones(3, 2, 16).half()
    layer = SimpleNamespace(
        kv_cache=(torch.empty(10, 3, 64), pool),
        conv1d=torch.nn.Conv1d(64, 64, 4, groups=64),
        activation="silu",
        use_replayssm=False,
        head_k_dim=16,
        **gates,
    )
    metadata = SimpleNamespace(non_spec_state_indices_tensor=int32([[4, 9], [2, 9], [0, 9]])[:, 0], num_actual_tokens=3)
    decode = gdn_layer.QwenGatedDeltaNetAttention._forward_core_decode_non_spec
    with patch.object(gdn_layer, "causal_conv1d_update", lambda mixed, *others, **named: mixed):
        decode(layer, packed(vectors), gates["b"], gates["a"], out, metadata)
    assert changed_slots(pool, before) == [2, 4]
    assert not out[2].any()
    agreement("gdn:fused_recurrent_gated_delta_rule_packed_decode")


@pytest.mark.parametrize(
    ("offsets", "slots", "accepted", "written"),
    [
        ([0, 1, 2], [4, 2, 7], None, [2, 4]),
        ([0, 3, 5, 5], [[1, 2, 3], [4, 5, 6], [0, 0, 0]], [2, 3, 1], [1, 2, 3, 4, 5]),
    ],
    ids=["beside a prefill", "padded drafts"],
)
def test_ragged_gdn(agreement, offsets, slots, accepted, written):
    vectors, gates, pool = gdn_inputs(offsets[-1] + bool(accepted))
    before = pool.clone()
    gdn_layer.fused_sigmoid_gating_delta_rule_update(
        **vectors | gates,
        initial_state=pool,
        cu_seqlens=int32(offsets),
        ssm_state_indices=int32(slots),
        num_accepted_tokens=accepted and int32(accepted),
        use_qk_l2norm_in_kernel=True,
    )
    assert changed_slots(pool, before) == written
    agreement("gdn:fused_sigmoid_gating_delta_rule_update")


def test_an_option_that_we_lack_runs_vllms_kernel():
    vectors, gates, pool = gdn_inputs(1)
    before, batch = pool.clone(), {"cu_seqlens": int32([0, 1]), "ssm_state_indices": int32([3])}
    gdn_layer.fused_sigmoid_gating_delta_rule_update(**vectors | gates | batch, initial_state=pool, beta_scale=2.0)
    assert changed_slots(pool, before) == [3]
    (reason,) = engines.report()["gdn:fused_sigmoid_gating_delta_rule_update"]["declined"]
    assert "beta_scale" in reason


def test_turboquant(agreement):
    from vllm.model_executor.layers.quantization.turboquant.config import TurboQuantConfig

    backend = object.__new__(turboquant_attn.TurboQuantAttentionImpl)
    backend.tq_config = TurboQuantConfig.from_cache_dtype("turboquant_4bit_nc", 64)
    vars(backend).update(
        head_size=64, num_heads=2, scale=0.125, max_num_kv_splits=2, _soa_store=False, _use_flydsl=False
    )
    layer, cache = torch.nn.Module(), torch.zeros(3, 1, 16, 70, dtype=torch.uint8).transpose(1, 2)
    backend._ensure_on_device(layer, torch.device("cpu"))
    torch.manual_seed(0)
    backend._store_kv(*torch.randn(2, 7, 1, 64).half(), cache, torch.tensor([*range(16, 22), -1]), layer)
    assert not cache[0].any()
    agreement("turboquant:triton_turboquant_store", limit=0.02)
    metadata = SimpleNamespace(block_table=int32([[1], [0]]), seq_lens=int32([6, 0]))
    tables = (layer._tq_Pi, layer._tq_centroids, layer._tq_PiT)
    output = backend._decode_attention(torch.randn(2, 2, 64).half(), cache, metadata, *tables, layer)
    assert not output[1].any()
    agreement("turboquant:triton_turboquant_decode_attention")


@pytest.mark.parametrize("queries", [1, 3, 9])
def test_attention_takes_decode_and_leaves_prefill(agreement, queries):
    backend = object.__new__(flash_attn.FlashAttentionImpl)
    vars(backend).update(head_size=64, num_kv_heads=1, scale=0.125, attn_type="decoder", kv_cache_dtype="auto")
    vars(backend).update(vllm_flash_attn_version=3, supports_quant_query_input=True, dcp_world_size=1, sinks=None)
    vars(backend).update(sliding_window=(-1, -1), alibi_slopes=None, logits_soft_cap=0)
    # FlashAttention ignores the scales unless the cache is FP8.
    layer = SimpleNamespace(**{f"_{name}_scale{end}": torch.tensor(2.0) for name in "qkv" for end in ("", "_float")})
    metadata = SimpleNamespace(
        **dict.fromkeys(["scheduler_metadata", "mm_prefix_query_range_tensor", "rswa_prefix_lens"]),
        num_actual_tokens=queries + 2,
        query_start_loc=int32([0, queries, queries + 1, queries + 1]),
        seq_lens=int32([20, 5, 0]),
        block_table=int32([[2, 1], [3, 0], [0, 0]]),
        max_query_len=queries,
        max_seq_len=20,
        max_num_splits=32,
        causal=True,
    )
    query, output = torch.randn(queries + 2, 2, 64).half(), torch.zeros(queries + 2, 2, 64).half()
    backend.forward(layer, query, None, None, torch.randn(4, 16, 1, 128).half().transpose(1, 2), metadata, output)
    assert output[:-1].any(2).all()
    if queries <= 8:
        agreement("paged_decode:flash_attn_varlen_func")
    else:
        (reason,) = engines.report()["paged_decode:flash_attn_varlen_func"]["declined"]
        assert "prefill" in reason


@pytest.mark.parametrize("name", ["fused_topk", "fused_topk_bias", "grouped_topk"])
def test_padded_rows_get_no_expert(agreement, name):
    logits, bias = peaked_logits(4, 16), torch.linspace(0, 0.1, 16)
    router = {
        "fused_topk": lambda: fused_topk_router.FusedTopKRouter(2, 16),
        "fused_topk_bias": lambda: fused_topk_bias_router.FusedTopKBiasRouter(2, 16, bias, True, 2.5),
        "grouped_topk": lambda: grouped_topk_router.GroupedTopKRouter(2, 16, 4, 2, True, "sigmoid", 2.5, bias),
    }[name]()
    context = SimpleNamespace(is_padding=torch.tensor([False, False, False, True, True]))
    with patch.object(forward_context, "_forward_context", context):
        _, ids = router._compute_routing(logits, logits, None)
    assert (ids[:3] >= 0).all()
    assert ids[3].tolist() == [-1, -1]
    agreement(f"moe:{name}", limit=1e-6)


def draw(requests, logits, position=5, **options):
    """One step of a new sampler, which stands for one rank."""
    count, cpu = len(requests), torch.device("cpu")
    states = RequestState(count, 16, 16, 0, VOCABULARY, cpu)
    sampler = Sampler(SimpleNamespace(reasoning_config=None), count, VOCABULARY, cpu, states, **options)
    for index, settings in enumerate(requests):
        sampler.add_request(index, SamplingParams(**settings))
    sampler.apply_staged_writes()
    rows, zeros = torch.arange(count, dtype=torch.int32), torch.zeros(count, dtype=torch.int32)
    batch = (rows, rows, rows.numpy(), torch.full((count,), position), zeros, zeros, np.full(count, position + 1))
    return sampler.sample(logits, *batch, return_logprobs=bool(options))[0]


@pytest.mark.parametrize("extra", [{}, {"seed": 3}, {"logit_bias": {7: 100.0}}], ids=["fused", "seeded", "biased"])
def test_tokens_come_from_what_vllm_keeps(agreement, extra):
    kinds = [{"temperature": 0}, {"top_k": 3}, {"temperature": 0.5, "top_p": 0.6}, {"min_p": 0.2, "top_p": 0.7}]
    logits = peaked_logits(17)
    tokens = draw([*kinds * 4, extra], logits)
    assert tokens.dtype == torch.int64
    assert torch.equal(tokens[:16:4], logits[:16:4].argmax(1))
    assert tokens[16] == 7 or "logit_bias" not in extra
    agreement("sampling:Sampler.sample", limit=0)


def filter_as_on_a_gpu(logits, k, p, **others):
    """vLLM's Triton filter, with a program for each row."""
    tables = (topk_topp_triton._PERCENTILE_TO_STD_TABLE, topk_topp_triton._NORMAL_CDF_TO_SIGMA_TABLE)
    topk_topp_triton._topk_topp_kernel[(len(logits),)](
        *(logits, logits.stride(0), torch.empty_like(logits), *map(torch.tensor, tables), k, p, *logits.shape),
        MASK_VALUE=-torch.inf,
        TOPK_ENABLED=k is not None,
        TOPP_ENABLED=p is not None,
        SPLIT_COVERS_PONLY=False,
    )
    return logits


@pytest.fixture
def _triton_filter(monkeypatch):
    # The interpreter's `tl.range` yields Python ints, which the kernel cannot widen. Each program has just one row.
    class Language:
        def __getattr__(self, name):
            return (lambda row, *others: [row]) if name == "range" else getattr(tl, name)

    monkeypatch.setattr(topk_topp_triton, "tl", Language())
    monkeypatch.setattr(topk_topp_triton, "language", tl, raising=False)
    monkeypatch.setattr(topk_topp_sampler, "HAS_TRITON", True)
    monkeypatch.setattr(topk_topp_sampler, "apply_top_k_top_p_triton", filter_as_on_a_gpu, raising=False)


def tied_logits(rows):
    """Token 0 has 5/8 of the mass of the best three, but only 5/11 with all four tokens that tie for third place."""
    logits = peaked_logits(1) - 20
    logits[0, :6] = torch.tensor([5.0, 2, 1, 1, 1, 1]).log()
    return logits.repeat(rows, 1)


@pytest.mark.usefixtures("_triton_filter")
def test_a_tie_at_top_k_lets_one_more_token_through_top_p(agreement):
    kept = filter_as_on_a_gpu(tied_logits(1), int32([3]), torch.tensor([0.6]))
    assert kept[0].isfinite().nonzero().tolist() == [[0]]
    np.random.seed(0)
    tokens = draw([{"top_k": 3, "top_p": 0.6}] * 15 + [{"top_p": 0.3}], tied_logits(16))
    assert set(tokens.tolist()) == {0, 1}
    agreement("sampling:Sampler.sample", limit=0)


@pytest.mark.usefixtures("_triton_filter")
def test_a_mixed_batch_with_many_ties(agreement):
    few_tokens = {"top_k": 5, "top_p": 0.6, "allowed_token_ids": [11, 12]}
    kinds = [{"temperature": 0.8, "top_k": 20, "top_p": 0.9}, {"top_k": 2}, {"temperature": 0}, {}, few_tokens]
    np.random.seed(0)
    tokens = draw(kinds * 8, peaked_logits(40).round())
    assert set(tokens[4::5].tolist()) <= {11, 12}
    agreement("sampling:Sampler.sample", limit=0)


@pytest.mark.usefixtures("_triton_filter")
@pytest.mark.parametrize("filters", [{"top_k": 3, "top_p": 0.6}, {"top_k": 2}])
def test_the_first_token_past_a_cut_is_noticed(monkeypatch, filters):
    monkeypatch.setattr(sampling, "sample", lambda *arguments, **keywords: torch.tensor([2]))
    draw([filters], tied_logits(1))
    assert engines.report()["sampling:Sampler.sample"]["compared"]["tokens"]["largest"] == pytest.approx(np.log(2))


@pytest.mark.parametrize("others", [[], [{"top_k": 5}], [{"seed": 3}]], ids=["alone", "mixed", "beside a seed"])
@pytest.mark.usefixtures("_triton_filter")
def test_top_k_1_takes_the_first_of_tied_tokens(others):
    logits = peaked_logits(12 + len(others))
    logits[:, [7, 9, 200]] = 20
    assert filter_as_on_a_gpu(logits[:1].clone(), int32([1]), None)[0].isfinite().nonzero().tolist() == [[7]]
    assert draw([{"top_k": 1}] * 12 + others, logits)[:12].tolist() == [7] * 12


def test_every_rank_draws_the_same_tokens_and_each_position_others():
    def on_rank(rank, position):
        np.random.seed(0)  # vLLM seeds every rank alike.
        torch.manual_seed(rank)
        return draw([{"temperature": 2.0, "top_k": 100}] * 8, peaked_logits(1).expand(8, -1), position).tolist()

    assert on_rank(0, 5) == on_rank(1, 5) != on_rank(0, 6)
    assert len(set(on_rank(0, 5))) > 4


def test_a_seeded_request_does_not_depend_on_its_batch():
    seeded, logits = {"temperature": 2.0, "top_p": 0.99, "seed": 11}, peaked_logits(3)
    for position in range(4):
        beside_others = draw([{"top_k": 5}, {"temperature": 0}, seeded], logits, position)
        assert draw([seeded], logits[2:], position)[0] == beside_others[2]


def test_processed_log_probabilities_stay_with_vllm():
    logits = peaked_logits(1)
    assert draw([{"top_k": 1}], logits, logprobs_mode="processed_logprobs") == logits.argmax()
    (reason,) = engines.report()["sampling:Sampler.sample"]["declined"]
    assert "processed log-probabilities" in reason


def test_batch_invariance_is_not_broken_in_silence(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert envs.VLLM_BATCH_INVARIANT
    with pytest.raises(engines.PluginError, match="VLLM_BATCH_INVARIANT is on"):
        engines.register_vllm()
