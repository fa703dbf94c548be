"""The models and the engines of the benchmark. Each model has its original's layers, but few, with random weights."""

from dataclasses import dataclass, field
from typing import Any

GIB = 2**30
# The tokens that a request may generate after its prompt.
ROOM = 1024
DRAFTS = 3

QWEN = {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "hidden_size": 2048,
    "vocab_size": 151_936,
    "max_position_embeddings": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    # The original has 512 experts and chooses 10. With 64, all the engines fit one card together.
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
# Llama 3.1 8B. vLLM leaves the caches of the first two and the last two layers in bf16, so four use TurboQuant.
LLAMA = {
    # vLLM's own code for these layers goes by Mistral's name. Under Llama's, it would wrap Transformers' model.
    "architectures": ["MistralForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
# A check needs only the attention layers at their real size.
SMALL_LLAMA = LLAMA | {"num_hidden_layers": 6, "intermediate_size": 2048, "vocab_size": 32_000}

FOR_QWEN = {"gdn_prefill_backend": "triton", "moe_backend": "triton"}
FOR_LLAMA = {"kv_cache_dtype": "turboquant_4bit_nc"}
SPECULATION = {"method": "ngram_gpu", "num_speculative_tokens": DRAFTS, "prompt_lookup_min": 1, "prompt_lookup_max": 2}

PACKED, UPDATE = "gdn:fused_recurrent_gated_delta_rule_packed_decode", "gdn:fused_sigmoid_gating_delta_rule_update"
TURBOQUANT = ("turboquant:triton_turboquant_store", "turboquant:triton_turboquant_decode_attention")
ATTENTION, SAMPLER, ROUTER = "paged_decode:flash_attn_varlen_func", "sampling:Sampler.sample", "moe:fused_topk"


@dataclass(frozen=True)
class Setup:
    """One way to start vLLM. It is either checked, or timed with and without the plugin."""

    model: str
    config: dict[str, Any]
    options: dict[str, Any]
    graphs: bool
    cache_gib: float
    # For a check, the call sites that must be compared.
    sites: tuple[str, ...] = ()
    # For a timing, the prompts' length at each batch size.
    contexts: dict[int, int] = field(default_factory=dict)

    @property
    def speculates(self) -> bool:
        return "speculative_config" in self.options

    @property
    def mode(self) -> str:
        return ("graphs" if self.graphs else "eager") + (" with drafts" if self.speculates else "")

    def engine_options(self) -> dict[str, Any]:
        longest = max(self.contexts.values(), default=1024)
        batches = list(self.contexts) or [1, 2, 4, 8, 16]
        sizes = [batch * (1 + DRAFTS * self.speculates) for batch in batches]
        graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": sizes}
        return {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "max_model_len": longest + ROOM,
            "max_num_seqs": max(batches),
            "max_num_batched_tokens": min(max(longest, 2048), 8192) + max(sizes),
            "kv_cache_memory_bytes": int(self.cache_gib * GIB),
            # With a cache of fixed size, this is only what must be free when the engine starts.
            "gpu_memory_utilization": 0.03,
            **({"compilation_config": graphs} if self.graphs else {"enforce_eager": True}),
            **self.options,
        }


def _checks(name: str, model: str, config: Any, options: Any, sites: tuple[str, ...]) -> dict[str, Setup]:
    modes = {"eager": False, "graphs": True}
    return {f"check-{name}-{mode}": Setup(model, config, options, modes[mode], 1, sites) for mode in modes}


QWEN_CONTEXTS, LLAMA_CONTEXTS = {1: 1024, 16: 1024, 128: 1024}, {1: 32_768, 16: 32_768, 128: 8192}
SETUPS = {
    "time-qwen-graphs": Setup("Qwen3-Next", QWEN, FOR_QWEN, True, 1.5, contexts=QWEN_CONTEXTS),
    "time-llama-graphs": Setup("Llama with TurboQuant", LLAMA, FOR_LLAMA, True, 24, contexts=LLAMA_CONTEXTS),
    "time-qwen-eager": Setup("Qwen3-Next", QWEN, FOR_QWEN, False, 1.5, contexts=QWEN_CONTEXTS),
    **_checks("qwen", "Qwen3-Next", QWEN, FOR_QWEN, (PACKED, UPDATE, ATTENTION, SAMPLER, ROUTER)),
    **_checks(
        "drafts", "Qwen3-Next", QWEN, FOR_QWEN | {"speculative_config": SPECULATION}, (UPDATE, ATTENTION, ROUTER)
    ),
    **_checks("llama", "Llama with TurboQuant", SMALL_LLAMA, FOR_LLAMA, (*TURBOQUANT, ATTENTION, SAMPLER)),
}
