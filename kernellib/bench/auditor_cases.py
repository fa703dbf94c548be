"""Cases for the auditor's benchmark: calls into released kernels with a known address bug, and one kernel of our own."""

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


def liger_swiglu(rows: int, device: str = "cuda") -> None:
    swiglu = importlib.import_module("liger_kernel.ops.swiglu").LigerSiLUMulFunction
    swiglu.apply(*(_activations(1, rows, LLAMA_INTERMEDIATE, device=device) for _ in range(2)))


def liger_rms_norm(rows: int, device: str = "cuda") -> None:
    rms_norm = importlib.import_module("liger_kernel.ops.rms_norm").LigerRMSNormFunction
    rms_norm.apply(_activations(1, rows, LLAMA_HIDDEN, device=device), _activations(LLAMA_HIDDEN, device=device), 1e-6)


def unsloth_swiglu(tokens: int, device: str = "cuda") -> None:
    # unsloth's start-up needs transformers and a real card, and this kernel needs none of it.
    for package in ("unsloth", "unsloth.kernels"):
        if package not in sys.modules and (spec := importlib.util.find_spec(package)):
            sys.modules[package] = importlib.util.module_from_spec(spec)
    utilities = sys.modules.setdefault("unsloth.kernels.utils", types.ModuleType("utils"))
    vars(utilities).update(calculate_settings=None, torch_gpu_device=lambda device: torch.no_grad())
    swiglu = importlib.import_module("unsloth.kernels.swiglu").swiglu_fg_kernel
    swiglu(*(_activations(1, tokens, LLAMA_INTERMEDIATE, device=device) for _ in range(2)))


def fla_scaled_dot(tokens: int) -> None:
    forward = importlib.import_module("fla.ops.common.chunk_scaled_dot_kkt").chunk_scaled_dot_kkt_fwd
    heads = (16, tokens, 64)
    forward(k=_activations(*heads, 128), g=_activations(*heads).float(), beta=_activations(*heads))


def fla_delta_rule(sequences: int, tokens: int, head_dim: int) -> None:
    forward = importlib.import_module("fla.ops.common.chunk_delta_h").chunk_gated_delta_rule_fwd_h
    forward(**{name: _activations(sequences, tokens, 32, head_dim) for name in "kwu"})


def fla_squared_relu(tokens: int) -> None:
    forward = importlib.import_module("fla.ops.rwkv7.channel_mixing").rwkv_relu_and_square_fwd
    forward(_activations(1, tokens, 3072), inplace=False)


@triton.jit
def _negate_rows(x_ptr, WIDTH: tl.constexpr, INDEX: tl.constexpr):  # type: ignore[no-untyped-def]
    pointers = x_ptr + (tl.program_id(0).to(INDEX) * WIDTH + tl.arange(0, WIDTH))
    tl.store(pointers, -tl.load(pointers))


@torch.library.custom_op("kernellib_bench::negate_rows", mutates_args=("x",))
def _negate(x: torch.Tensor, wide: bool) -> None:
    _negate_rows[(len(x),)](x, WIDTH=x.shape[1], INDEX=tl.int64 if wide else tl.int32)


def custom_op(rows: int, wide: int = 0, device: str = "cuda") -> None:
    _negate(_activations(rows, 8192, device=device), bool(wide))
