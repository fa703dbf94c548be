import torch
import triton
import triton.language as tl


@triton.jit
def gather_kernel(out_ptr, pool_ptr, slots_ptr, slot_stride, BLOCK: tl.constexpr):
    request, columns = tl.program_id(0), tl.arange(0, BLOCK)
    slot = tl.load(slots_ptr + request)
    state = tl.load(pool_ptr + slot * slot_stride + columns)
    tl.store(out_ptr + request * BLOCK + columns, state)


def gather(slots):
    pool = torch.empty(slots, 540_672, device="cuda")
    index = torch.randint(slots, (8,), dtype=torch.int32, device="cuda")
    gather_kernel[(8,)](torch.empty(8, 128, device="cuda"), pool, index, pool.stride(0), BLOCK=128)
