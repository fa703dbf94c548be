"""Small kernels with their cases, for the tests to check, edit and break."""

import torch
import triton
import triton.language as tl

from kernellib.ops import gdn

BLOCK = 64
HALF_BLOCK = BLOCK // 2
GAIN = tl.constexpr(2.0)


@triton.jit
def amplified(x):
    return x * GAIN


@triton.jit
def amplify_kernel(x_ptr, out_ptr, n, NEGATE: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, offsets < n)
    if NEGATE:
        x = -x
    tl.store(out_ptr + offsets, amplified(x), mask=offsets < n)


def launch(x, out, block=HALF_BLOCK):
    amplify_kernel[(triton.cdiv(len(x), block),)](x, out, len(x), False, block, num_warps=1)


def amplify(n):
    x = torch.randn(n, device="cuda")
    out = torch.empty_like(x)
    launch(x, out)
    return out


@triton.jit
def softmax_kernel(x_ptr, out_ptr, width, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    start = tl.program_id(0).to(tl.int64) * width
    x = tl.load(x_ptr + start + columns, columns < width, float("-inf")).to(tl.float32)
    e = tl.exp(x - tl.max(x))
    tl.store(out_ptr + start + columns, e / tl.sum(e), columns < width)


def softmax(width, dtype=torch.bfloat16):
    x = torch.randn(3, width, device="cuda").to(dtype)
    out = torch.empty_like(x)
    softmax_kernel[(3,)](x, out, width, triton.next_power_of_2(width))
    return out


@triton.autotune([triton.Config({"TILE": 16}), triton.Config({"TILE": 32})], key=[])
@triton.jit
def matmul_kernel(a_ptr, b_ptr, c_ptr, M, N, K, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, TILE):
        inner = start + tl.arange(0, TILE)
        a = tl.load(a_ptr + rows * K + inner[None, :], (rows < M) & (inner[None, :] < K), 0.0)
        b = tl.load(b_ptr + inner[:, None] * N + columns, (inner[:, None] < K) & (columns < N), 0.0)
        total += tl.dot(a, b)
    tl.store(c_ptr + rows * N + columns, total, (rows < M) & (columns < N))


def matmul(m, n, k):
    a, b = torch.randn(m, k, device="cuda").half(), torch.randn(k, n, device="cuda").half()
    c = a.new_empty(m, n)
    matmul_kernel[lambda meta: (triton.cdiv(m, meta["TILE"]), triton.cdiv(n, meta["TILE"]))](a, b, c, m, n, k)
    return c


@triton.jit
def count_kernel(ids_ptr, counts_ptr):
    tl.atomic_add(counts_ptr + tl.load(ids_ptr + tl.program_id(0)), 1)


def count(n):
    ids, counts = torch.randint(5, (n,), device="cuda"), torch.zeros(5, device="cuda", dtype=torch.int32)
    count_kernel[(n,)](ids, counts)


@triton.jit
def fill_kernel(out_ptr, n, VALUE: tl.constexpr):
    places = tl.arange(0, 8)
    tl.store(out_ptr + places, VALUE, places < n)


def fill(stored, value, dtype):
    out = torch.empty(8, device="cuda", dtype=dtype)
    out[0] = 1
    fill_kernel[(1,)](out[1:], stored, value)
    return out


def decode(slots, device="cuda"):
    q, k, v = (torch.randn(2, 1, 1, 128, device=device, dtype=torch.bfloat16) for _ in range(3))
    a, b = (torch.randn(2, 1, 1, device=device, dtype=torch.bfloat16) for _ in range(2))
    A_log, dt_bias = torch.randn(2, 1, device=device)
    pool = torch.randn(slots, 1, 128, 128, device=device)
    index = torch.tensor([slots - 1, 0], device=device, dtype=torch.int32)
    output, _ = gdn.gated_delta_rule_decode_pretranspose(
        q, k, v, None, A_log, a, dt_bias, b, initial_state=pool, initial_state_indices=index
    )
    return output
