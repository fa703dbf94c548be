"""A small case for each family. Each returns what its kernels write, by the name of the kernel's parameter."""

import torch

from kernellib.ops import fp4, gdn, moe, sampling
from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper
from kernellib.ops.turboquant import TurboQuant


def on_cpu(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def randn(*shape, dtype=torch.bfloat16):
    return on_cpu(*shape, dtype=dtype).cuda()


def gdn_decode():
    q, k, v = randn(3, 1, 1, 1, 128)
    a, b = randn(2, 1, 1, 1)
    a_log, dt_bias = randn(2, 1, dtype=torch.float32)
    pool, slots = randn(3, 1, 128, 128, dtype=torch.float32), torch.tensor([2], device="cuda")
    output, _ = gdn.gated_delta_rule_decode_pretranspose(
        q, k, v, None, a_log, a, dt_bias, b, initial_state=pool, initial_state_indices=slots
    )
    return {"output_ptr": output, "pool_ptr": pool}


def routing():
    weights, ids = moe.moe_fused_topk(randn(3, 64, dtype=torch.float32), topk=4, renormalize=True)
    return {"weights_ptr": weights, "ids_ptr": ids}


def quantise():
    codes, scales = fp4.mxfp4_quantize(randn(5, 256), sfLayout=fp4.SfLayout.layout_linear)
    return {"codes_ptr": codes, "scales_ptr": scales}


def renormalise():
    return {"output_ptr": sampling.top_p_renorm_probs(randn(1, 1000, dtype=torch.float32).softmax(1), 0.9)}


def sample():
    return {"tokens_ptr": sampling.sample(randn(1, 4000), top_k=50, top_p=0.9, seed=1)}


def turboquant_decode():
    preset = TurboQuant("turboquant_4bit_nc", head_size=128, device="cuda")
    cache = preset.new_cache(num_blocks=4, block_size=16, kv_heads=1)
    preset.store(*randn(2, 20, 1, 128), cache, slot_mapping=torch.arange(20, device="cuda"))
    table, lengths = torch.tensor([[0, 1]], device="cuda"), torch.tensor([20], device="cuda")
    return {"output_ptr": preset.decode(randn(1, 4, 128), cache, table, lengths)}


def paged_decode():
    indptr, indices, last_page_len = (torch.tensor(each, dtype=torch.int32) for each in ([0, 3], [4, 0, 7], [5]))
    wrapper = BatchDecodeWithPagedKVCacheWrapper(torch.empty(2**25, dtype=torch.uint8, device="cuda"), "NHD")
    wrapper.plan(indptr, indices, last_page_len, num_qo_heads=32, num_kv_heads=8, head_dim=128, page_size=16)
    query, cache = randn(1, 32, 128, dtype=torch.float16), randn(10, 2, 16, 8, 128, dtype=torch.float16)
    return {"output_ptr": wrapper.run(query, cache)}
