"""The store and the decode of vLLM's TurboQuant back end."""

from typing import Any

from kernellib.engines._comparing import Comparison, Region
from kernellib.engines._sites import Site
from kernellib.ops import turboquant

BACKEND = ("vllm.v1.attention.backends.turboquant_attn",)
KERNELS = "vllm.v1.attention.ops"
STORE_PARAMETERS = "key value kv_cache slot_mapping PiT midpoints mse_bits key_packed_size value_quant_bits key_fp8"
DECODE_PARAMETERS = """query kv_cache block_table seq_lens Pi centroids scale mse_bits key_packed_size value_quant_bits
    key_fp8 norm_correction PiT mid_o_buf output_buf lse_buf buf_holder max_num_kv_splits"""
BUFFERS = ("mid_o_buf", "output_buf", "lse_buf", "buf_holder")


def verify_store(comparison: Comparison, *arguments: Any, **keywords: Any) -> None:
    call = dict(zip(STORE_PARAMETERS.split(), arguments, strict=False)) | keywords
    cache, mapping = call["kv_cache"], call["slot_mapping"]
    blocks, block_size = cache.shape[:2]
    slots = mapping.long().clamp(0, blocks * block_size - 1)
    ours, theirs = comparison.run_both((), call, [Region(cache, (slots // block_size, slots % block_size))])
    comparison.note("bytes", (ours.written[0] != theirs.written[0]).flatten(1).float().mean(1), mapping >= 0)


def verify_decode(comparison: Comparison, *arguments: Any, **keywords: Any) -> Any:
    call = dict(zip(DECODE_PARAMETERS.split(), arguments, strict=False)) | keywords
    output = comparison.ours(**call)
    # Without the shared buffers, vLLM's kernel allocates its own and leaves our output alone.
    expected = comparison.engine(**call | dict.fromkeys(BUFFERS))
    comparison.note_values("output", output, expected, call["seq_lens"][: len(output)] > 0)
    return output


SITES = (
    Site(
        "turboquant",
        BACKEND,
        "triton_turboquant_store",
        turboquant.triton_turboquant_store,
        verify_store,
        STORE_PARAMETERS,
        f"{KERNELS}.triton_turboquant_store:triton_turboquant_store",
    ),
    Site(
        "turboquant",
        BACKEND,
        "triton_turboquant_decode_attention",
        turboquant.triton_turboquant_decode_attention,
        verify_decode,
        DECODE_PARAMETERS,
        f"{KERNELS}.triton_turboquant_decode:triton_turboquant_decode_attention",
    ),
)
