"""Cases for the auditor's benchmark: released kernels with a known address bug, and one kernel of our own."""

import importlib
import importlib.util
import sys
import types

import torch
import triton
import triton.language as tl

LLAMA_HIDDEN, LLAMA_INTERMEDIATE = 4096, 14336


def _activations(*shape: int, device: str = "cuda") -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device)


def _skip_start_up(*packages: str) -> None:
    for package in packages:
        if package not in sys.modules and (spec := importlib.util.find_spec(package)):
            sys.modules[package] = importlib.util.module_from_spec(spec)


def liger_swiglu(rows: int, device: str = "cuda") -> None:
    swiglu = importlib.import_module("liger_kernel.ops.swiglu").LigerSiLUMulFunction
    swiglu.apply(*(_activations(1, rows, LLAMA_INTERMEDIATE, device=device) for _ in range(2)))


def liger_rms_norm(rows: int, device: str = "cuda") -> None:
    rms_norm = importlib.import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction
    rms_norm.apply(_activations(1, rows, LLAMA_HIDDEN, device=device), _activations(LLAMA_HIDDEN, device=device), 1e-6)


def unsloth_swiglu(tokens: int, device: str = "cuda") -> None:
    # unsloth's start-up needs transformers and a real card, and this kernel needs none of it.
    _skip_start_up("unsloth", "unsloth.kernels")
    utilities = sys.modules.setdefault("unsloth.kernels.utils", types.ModuleType("utils"))
    vars(utilities).update(calculate_settings=None, torch_gpu_device=lambda device: torch.no_grad())
    swiglu = importlib.import_module("unsloth.kernels.swiglu").swiglu_fg_kernel
    swiglu(*(_activations(1, tokens, LLAMA_INTERMEDIATE, device=device) for _ in range(2)))


def fla_scaled_dot(tokens: int, device: str = "cuda") -> None:
    forward = importlib.import_module("fla.ops.common.chunk_scaled_dot_kkt").chunk_scaled_dot_kkt_fwd
    keys, beta = _activations(16, tokens, 64, 128, device=device), _activations(16, tokens, 64, device=device)
    forward(k=keys, g=beta.float(), beta=beta)


def fla_delta_rule(sequences: int, tokens: int, head_dim: int, device: str = "cuda") -> None:
    forward = importlib.import_module("fla.ops.common.chunk_delta_h").chunk_gated_delta_rule_fwd_h
    forward(**{name: _activations(sequences, tokens, 32, head_dim, device=device) for name in "kwu"})


def fla_squared_relu(tokens: int, device: str = "cuda") -> None:
    forward = importlib.import_module("fla.ops.rwkv7.channel_mixing").rwkv_relu_and_square_fwd
    forward(_activations(1, tokens, 3072, device=device), inplace=False)


def flashinfer_gdn(slot: int, device: str = "cuda") -> None:
    _decode(torch.tensor([slot], dtype=torch.int32, device=device), slot + 1)


def flashinfer_gdn_any_slot(slots: int, device: str = "cuda") -> None:
    _decode(torch.randint(-1, slots, (1,), dtype=torch.int32, device=device), slots)


def _decode(indices: torch.Tensor, slots: int) -> None:
    _skip_start_up("flashinfer", "flashinfer.gdn_kernels")
    decode = importlib.import_module("flashinfer.gdn_kernels.gdn_decode_pretranspose").run_pretranspose_decode
    # The pool's size is compiled in, so it grows in steps. vLLM pads each slot from 32 heads to 33.
    pool = torch.empty(triton.cdiv(slots, 8192) * 8192, 33, 128, 128, device=indices.device)[:, :32]
    shapes = {"q": (16, 128), "k": (16, 128), "v": (32, 128), "output": (32, 128), "a": (32,), "b": (32,)}
    tensors = {name: _activations(1, 1, *shape) for name, shape in shapes.items()}
    tensors |= {name: torch.zeros(32, device=indices.device) for name in ("A_log", "dt_bias")}
    sizes = {"B": 1, "T": 1, "H": 16, "HV": 32, "K": 128, "V": 128}
    decode(
        pool, **tensors, **sizes, scale=1.0, use_qk_l2norm=True, use_pool_indexing=True, initial_state_indices=indices
    )


@triton.jit
def _negate_rows(x_ptr, WIDTH: tl.constexpr, INDEX: tl.constexpr):  # type: ignore[no-untyped-def]
    pointers = x_ptr + (tl.program_id(0).to(INDEX) * WIDTH + tl.arange(0, WIDTH))
    tl.store(pointers, -tl.load(pointers))


@torch.library.custom_op("kernellib_bench::negate_rows", mutates_args=("x",))
def _negate(x: torch.Tensor, wide: bool) -> None:
    _negate_rows[(len(x),)](x, WIDTH=x.shape[1], INDEX=tl.int64 if wide else tl.int32)


def custom_op(rows: int, wide: int = 0, device: str = "cuda") -> None:
    _negate(_activations(rows, 8192, device=device), bool(wide))
