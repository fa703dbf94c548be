import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import kernellib
from kernellib.ops._launch.interpreter import interpret
from kernellib.ops._launch.layouts import PythonGuard, guard_layouts
from kernellib.ops._launch.operation import Operation, choose_backend

CPU = torch.device("cpu")


@triton.jit
def _normalise(out_ptr, in_ptr, SIZE: tl.constexpr):
    values = tl.load(in_ptr + tl.arange(0, SIZE))
    tl.store(out_ptr + tl.arange(0, SIZE), values / values.max(0))


def test_a_kernel_still_compiles_after_it_was_interpreted():
    out = torch.empty(4)
    interpret(_normalise, (1,), out, torch.tensor([1.0, 2.0, 4.0, 8.0]), SIZE=4)
    assert out.tolist() == [0.125, 0.25, 0.5, 1.0]
    source = ASTSource(_normalise, {"out_ptr": "*fp32", "in_ptr": "*fp32", "SIZE": "constexpr"}, {"SIZE": 64})
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"enable_fp_fusion": True})
    assert "shfl.sync" in compiled.asm["ptx"] or "redux.sync" in compiled.asm["ptx"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_the_interpreter_rounds_to_nearest(dtype):
    values = torch.tensor([0.985, 0.9999, -0.3333, 1.0])
    out = torch.empty(4, dtype=dtype)
    interpret(_normalise, (1,), out, values, SIZE=4)
    assert torch.equal(out.float(), values.to(dtype).float())


def test_backend_nests_ends_on_error_and_stays_in_its_thread():
    with kernellib.backend("triton"):
        with pytest.raises(ValueError, match="got CPU tensors"), kernellib.backend("cute"):
            choose_backend(CPU, "cute")
        assert choose_backend(CPU, "cute") == "triton"
        with ThreadPoolExecutor() as other:
            assert other.submit(choose_backend, CPU, "cute").result() == "reference"
    assert choose_backend(torch.device("cuda"), "cute") == "cute"


@pytest.mark.parametrize("torch_has_its_guard", [True, False])
def test_a_plan_is_made_once_for_each_layout(monkeypatch, torch_has_its_guard):
    if not torch_has_its_guard:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")

    class Pair(NamedTuple):
        source: torch.Tensor
        target: torch.Tensor

    class Options(NamedTuple):
        factor: float

    planned = []

    def plan(call, options):
        planned.append(call.source.stride())
        return lambda source, target: target.copy_(source * options.factor)

    scale = Operation(f"test_scale_{torch_has_its_guard}", Pair, Options, ["target"], plan, check_contents=None)
    square = torch.ones(2, 2)
    for _ in range(3):
        scale((square, square), (2.0,))
        scale((square.clone().T, square), (1.0,))
        scale((square.clone(), square), (1.0,))
    assert planned == [(2, 1), (1, 2), (2, 1)]
    assert square.tolist() == [[8, 8], [8, 8]]


@pytest.mark.parametrize("make_guard", [guard_layouts, PythonGuard])
def test_a_guard_tells_layouts_apart(make_guard):
    first, second = torch.ones(2, 2), torch.ones(2, 2)
    guard = make_guard([first, second])
    assert guard.check(second, first.clone())
    for other in (second.T, second[:1], second[None], second.int(), second.to("meta")):
        assert not guard.check(first, other)


def test_unknown_backend():
    with pytest.raises(ValueError, match="backend is 'cuda'; expected 'cute', 'triton' or 'reference'"):
        kernellib.backend("cuda")


@pytest.mark.parametrize(
    ("module", "absent"),
    [("kernellib.cli", "torch matplotlib"), ("kernellib.ops.gdn", "matplotlib IPython cutlass kernellib.audit")],
)
def test_imports_stay_light(module, absent):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert module in loaded
    assert not set(absent.split()) & set(loaded)


@triton.jit
def _invert_kernel(words_ptr):
    pointers = words_ptr + tl.arange(0, 2)
    tl.store(pointers, ~tl.load(pointers))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.int32], ids=str)
def test_the_interpreter_inverts_the_bits_of_any_integer(dtype):
    words = torch.tensor([0, 5], dtype=dtype)
    expected = ~words.numpy()
    interpret(_invert_kernel, (1,), words)
    assert words.tolist() == expected.tolist()
