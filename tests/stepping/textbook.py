"""Kernels as a reader would write them. Each case returns its result and what torch computes for it."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.math import rsqrt
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.heuristics({"BLOCK": lambda arguments: triton.next_power_of_2(arguments["n_columns"])})
@triton.jit
def softmax_kernel(out_ptr, x_ptr, n_rows, n_columns, BLOCK: tl.constexpr):
    for row in tl.range(tl.program_id(0), n_rows, tl.num_programs(0), num_stages=2):
        columns = tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row * n_columns + columns, columns < n_columns, other=-float("inf"))
        weights = tl.exp(x - x.max(0))
        tl.store(out_ptr + row * n_columns + columns, weights / tl.sum(weights), columns < n_columns)


def softmax(rows=5, columns=100):
    x = torch.randn(rows, columns).cuda()
    assert x.is_cuda
    assert x.device.type == "cuda"
    out = torch.empty_like(x)
    with torch.cuda.device(x.device):
        programs = torch.cuda.get_device_properties(x.device).multi_processor_count // 66
        softmax_kernel[(programs,)](out, x, rows, columns)
    torch.cuda.synchronize()
    return out, x.softmax(1)


@triton.autotune([triton.Config({"TILE": tile, "STEP": 16}, num_warps=4) for tile in (32, 64)], key=["m", "n", "k"])
@triton.jit
def matmul_kernel(a_ptr, b_ptr, c_ptr, m, n, k, TILE: tl.constexpr, STEP: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inner = tl.arange(0, STEP)
    a_tile = a_ptr + rows[:, None] * k + inner[None, :]
    b_tile = b_ptr + inner[:, None] * n + columns[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, STEP):
        left = min(STEP, k - start)
        a = tl.load(a_tile, (rows[:, None] < m) & (inner[None, :] < left), other=0.0)
        b = tl.load(b_tile, (inner[:, None] < left) & (columns[None, :] < n), other=0.0)
        total = tl.dot(a, b, total)
        a_tile += STEP
        b_tile += STEP * n
    tl.store(c_ptr + rows[:, None] * n + columns[None, :], total, (rows[:, None] < m) & (columns[None, :] < n))


def matmul(m=40, n=50, k=40, dtype=torch.bfloat16):
    a, b = torch.randn(m, k, device="cuda").to(dtype), torch.randn(k, n, device="cuda").to(dtype)
    c = torch.empty(m, n, device="cuda")
    matmul_kernel[lambda meta: (triton.cdiv(m, meta["TILE"]), triton.cdiv(n, meta["TILE"]))](a, b, c, m, n, k)
    assert matmul_kernel.best_config.kwargs["TILE"] in (32, 64)
    return c, a.float() @ b.float()


def matmul_fp8():
    return matmul(dtype=torch.float8_e4m3fn)


@triton.jit
def merge_moments(mean_a, square_a, count_a, mean_b, square_b, count_b):
    count = count_a + count_b
    share = tl.where(count == 0, 0.0, count_b / count)
    step = mean_b - mean_a
    return mean_a + step * share, square_a + square_b + step * step * count_a * share, count


@triton.jit
def layer_norm_kernel(x_ptr, weight_ptr, out_ptr, n, epsilon, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * n + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < n
    x = tl.load(x_ptr + offsets, inside, other=0.0).to(tl.float32)
    mean, square, count = tl.reduce((x, tl.zeros_like(x), inside.to(tl.float32)), 0, merge_moments)
    normal = ((x - mean) * rsqrt(square / count + epsilon.to(tl.float32))).to(tl.bfloat16)
    scaled = normal * tl.load(weight_ptr + tl.arange(0, BLOCK), inside) + 1.0
    tl.store(out_ptr + offsets, libdevice.tanh(scaled.to(tl.float32)), inside)


def layer_norm(rows=3, n=200):
    x, weight = torch.randn(rows, n, device="cuda:0"), torch.randn(n).to("cuda", torch.bfloat16)
    out = x.new_empty(rows, n)
    layer_norm_kernel[rows,](x, weight, out, n, 1e-5, BLOCK=256, num_warps=8)
    return out, (torch.nn.functional.layer_norm(x, (n,)).bfloat16() * weight + 1).float().tanh()


@triton.jit
def attend(state, q, k, v, visible):
    peak, total, weighted = state
    scores = tl.where(visible, tl.dot(q, k.T), -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
    return (
        new_peak,
        total * fade + tl.sum(weights, 1),
        weighted * fade[:, None] + tl.dot(weights, v, input_precision="bf16x3"),
    )


@triton.jit
def attention_kernel(q_ptr, k_ptr, v_ptr, out_ptr, length, D: tl.constexpr, TILE: tl.constexpr):
    first = tl.program_id(0) * TILE
    head = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * length * D
    q_block = tl.make_block_ptr(q_ptr + head, (length, D), (D, 1), (first, 0), (TILE, D), (1, 0))
    k_block = tl.make_block_ptr(k_ptr + head, (length, D), (D, 1), (0, 0), (TILE, D), (1, 0))
    v_block = tl.make_block_ptr(v_ptr + head, (length, D), (D, 1), (0, 0), (TILE, D), (1, 0))
    q = tl.load(q_block, boundary_check=(0,), padding_option="zero") * D**-0.5
    state = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32), tl.zeros([TILE, D], tl.float32)
    start = 0
    while start <= first:
        k = tl.load(k_block, boundary_check=(0,), padding_option="zero")
        v = tl.load(v_block, boundary_check=(0,), padding_option="zero")
        state = attend(state, q, k, v, first + tl.arange(0, TILE)[:, None] >= start + tl.arange(0, TILE)[None, :])
        k_block = tl.advance(k_block, (TILE, 0))
        v_block = v_block.advance((TILE, 0))
        start += TILE
    out_block = tl.make_block_ptr(out_ptr + head, (length, D), (D, 1), (first, 0), (TILE, D), (1, 0))
    tl.store(out_block, state[2] / state[1][:, None], boundary_check=(0,))


def attention(length=40):
    q, k, v = torch.randn(3, 2, 2, length, 16, device=torch.device("cuda"))
    out = torch.empty_like(q)
    attention_kernel[(triton.cdiv(length, 16), 2, 2)](q, k, v, out, length, D=16, TILE=16)
    return out, torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


@triton.jit
def histogram_kernel(values_ptr, counts_ptr, n, BLOCK: tl.constexpr, PARTS: tl.constexpr = 2):
    first = tl.program_id(0) * BLOCK * PARTS
    if first >= n:
        return
    for part in tl.static_range(PARTS):
        offsets = first + part * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(values_ptr + offsets, offsets < n)
        tl.atomic_add(counts_ptr + values, 1, offsets < n and not values < 0)


def histogram(n=100):
    values = torch.randint(-1, 10, (n,), device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    counts = torch.zeros(10, dtype=torch.int32, device="cuda")
    histogram_kernel[(4,)](values, counts, n, 32)
    return counts, values[values >= 0].bincount(minlength=10).int()


@triton.jit
def transpose_kernel(pointers, shape, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside = (rows < shape[0]) & (columns < shape[1])
    tile = tl.load(pointers[0] + rows * shape[1] + columns, inside)
    tl.store((pointers[1] + columns * shape[0] + rows).T, tl.trans(tile), inside.T)


def transpose(rows=20, columns=24):
    x = torch.randn(rows, columns, device="cuda", dtype=torch.float16)
    out = torch.empty(columns, rows, device="cuda", dtype=torch.float16)
    transpose_kernel[(triton.cdiv(rows, 16), triton.cdiv(columns, 16))]((x, out), (rows, columns), 16)
    return out, x.T


@triton.jit
def descriptor_kernel(source, out_ptr, rows, TILE: tl.constexpr):
    target = tl.make_tensor_descriptor(out_ptr, (rows, TILE), (TILE, 1), (TILE, TILE))
    tile = source.load([tl.program_id(0) * TILE, 0])
    target.store([tl.program_id(0) * TILE, 0], tl.sort(tile, 1) + tl.cumsum(tile, 1))


def descriptors(rows=20):
    x = torch.randn(rows, 16, device="cuda")
    out = torch.empty_like(x)
    descriptor_kernel[(2,)](TensorDescriptor.from_tensor(x, [16, 16]), out, rows, 16)
    return out, x.sort(1).values + x.cumsum(1)


@triton.jit
def larger(a, b):
    if a > b:
        return a
    return b


@triton.jit
def table_kernel(table_ptr, out_ptr, N: tl.constexpr):
    row_ptr = tl.load(table_ptr + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    running = tl.associative_scan(tl.load(row_ptr + tl.arange(0, N)), 0, larger)
    tl.store(out_ptr + tl.program_id(0) * N + tl.arange(0, N), running)


def pointer_table():
    rows = [torch.randn(8, device="cuda") for _ in range(3)]
    out = torch.empty(3, 8, device="cuda")
    table_kernel[(3,)](torch.tensor([row.data_ptr() for row in rows], device="cuda"), out, 8)
    return out, torch.stack(rows).cummax(1).values


CASES = [softmax, matmul, matmul_fp8, layer_norm, attention, histogram, transpose, descriptors, pointer_table]
