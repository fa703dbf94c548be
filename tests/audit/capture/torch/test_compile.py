"""The Triton that `torch.compile` generates is audited like any other."""

import inspect
import os

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from tests.audit import kernels
from tests.audit.kernels import cloned

needs_a_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="autograd must know of CUDA")


def empty(*shape, **options):
    return torch.empty(shape, device="cuda", **options)


def generated(run):
    return [name for name in run.kernels if name.startswith("triton_")]


@pytest.mark.parametrize(("rows", "outcome"), [(100, "clean"), (99, "fault")])
def test_a_generated_lookup_is_checked_against_its_table(run_case, rows, outcome):
    def case():
        index = torch.randint(100, (32,), device="cuda")
        torch.compile(lambda table: table[index].sin(), dynamic=False)(empty(rows, 64))

    run = run_case(case, outcome)
    assert len(generated(run)) == 1
    assert run.launches[0].launch.site.file == __file__
    if outcome == "fault":
        (fault,) = run.launches[0].result.faults
        assert fault.kind == "out-of-bounds"
        assert any("tl.load" in lines[fault.line] for lines in run.excerpts.values() if fault.line in lines)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_fault_in_the_users_kernel_names_the_users_line(run_case, backend):
    def case(masked):
        torch.compile(lambda x: cloned(x * 2, masked) + 1, fullgraph=True, backend=backend)(empty(1000))

    assert len(generated(run_case(lambda: case(True)))) == 2 * (backend == "inductor")
    source, first = inspect.getsourcelines(kernels.copy.fn)
    faults = {(it.file, it.line) for it in run_case(lambda: case(False), "fault").findings if it.severity == "fault"}
    assert faults == {(kernels.__file__, first + len(source) - 1)}


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128})], key=[])
@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)


@pytest.mark.parametrize(("length", "outcome"), [(256, "clean"), (192, "fault")])
def test_every_configuration_is_audited(run_all_configs, length, outcome):
    def filled(x):
        fill[lambda config: (triton.cdiv(x.numel(), config["BLOCK"]),)](x)

    run = run_all_configs(lambda: torch.compile(filled, dynamic=False)(empty(length)), outcome)
    assert [it.result.verdict for it in run.launches] == ["clean", outcome]


@needs_a_cuda_build
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backward_pass_is_audited(run_case, dynamic):
    def attend(x):
        return functional.scaled_dot_product_attention(x.sin(), x, x, is_causal=True)

    def case():
        x = empty(2, 4, 96, 64, dtype=torch.bfloat16, requires_grad=True)
        torch.compile(attend, dynamic=dynamic)(x).sum().backward()
        assert x.grad.is_cuda

    forward, backward = generated(run_case(case))
    assert "sin" in forward
    assert "cos" in backward


def test_dynamic_shapes_pass_32_bits(run_case):
    def case():
        double = torch.compile(lambda x: x * 2, dynamic=True)
        for rows in (3, 5, 2**20):
            double(empty(rows, 4096, dtype=torch.bfloat16))

    first, second, third = (it.launch.ptx for it in run_case(case).launches)
    assert first == second != third


def test_code_around_a_graph_break_runs_under_the_mocks(run_case):
    def branching(x):
        y = x.cos() * torch.tensor([2.0], device="cuda")
        return y.exp() if y.sum() > 0 else cloned(y + torch.ones(1000, device="cuda"), False)

    run = run_case(lambda: torch.compile(branching)(empty(1000)), "undecided")
    assert "copy" in run.kernels
    assert any("exp" in name for name in generated(run))


def test_questions_about_the_card_do_not_break_the_graph(run_case):
    def scaled(x):
        assert torch.cuda.get_device_capability() == (9, 0)
        with torch.cuda.device(x.device.index):
            return x * torch.cuda.get_device_properties(x.device).multi_processor_count

    assert generated(run_case(lambda: torch.compile(scaled, fullgraph=True)(empty(8))))


@pytest.mark.parametrize(("slots", "outcome"), [(16, "clean"), (15, "fault")])
def test_compiled_code_on_the_host_keeps_its_values(run_case, slots, outcome):
    run_case(lambda: kernels.gathered(torch.compile(lambda x: x * 2 + 1)(torch.arange(8)).cuda(), slots), outcome)


def attend_flexibly(block_mask=None):
    query = empty(1, 2, 256, 16, dtype=torch.bfloat16)
    torch.compile(flex_attention, dynamic=False)(query, query, query, block_mask=block_mask)


def test_flex_attention(run_case):
    assert any("flex_attention" in name for name in run_case(attend_flexibly).kernels)
    run_case(lambda: attend_flexibly(create_block_mask(lambda b, h, q, k: q >= k, None, None, 256, 256, "cuda")))


def test_a_block_mask_that_names_a_block_past_the_keys(run_case):
    def case():
        counts = torch.tensor([[[1, 1]]], dtype=torch.int32, device="cuda")
        blocks = torch.tensor([[[[0, 0], [2, 0]]]], dtype=torch.int32, device="cuda")
        attend_flexibly(BlockMask.from_kv_blocks(counts, blocks, compute_q_blocks=False))

    assert "out-of-bounds" in {it.kind for it in run_case(case, "fault").findings}


def refuse(graph, inputs):
    raise RuntimeError("This back end needs a card")


NOT_COMPILED = {
    "This back end needs a card": lambda x: torch.compile(lambda x: x + 1, backend=refuse, fullgraph=True)(x),
    "only a real run": lambda x: torch.compile(lambda x, scale: x * scale)(x, x.sum().item()),
    "by timing": lambda x: torch.compile(lambda x: (x @ x).relu(), mode="max-autotune")(x),
}


@pytest.mark.parametrize("reason", NOT_COMPILED)
def test_what_cannot_be_compiled_is_undecided_in_every_run(run_case, reason):
    for _ in range(2):
        (gap,) = run_case(lambda: cloned(NOT_COMPILED[reason](empty(64, 64))), "undecided").gaps
        assert reason in gap.reason
        assert gap.file == __file__


def test_code_that_was_compiled_in_the_caller_keeps_its_options(run_case):
    function, module = torch.compile(lambda x: x.tan(), dynamic=True), torch.compile(nn.Tanh(), backend="eager")
    (audited,) = run_case(lambda: module(function(empty(77)))).launches
    assert "tan" in audited.result.kernel
    assert "xnumel" in audited.launch.parameter_names
    assert "arith.constant dense<77>" not in audited.launch.ttir


def test_nothing_is_written_to_the_users_cache(run_case, tmp_path):
    def case():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
        torch.compile(lambda x: x.erf())(empty(8))

    assert generated(run_case(case))
    assert not list(tmp_path.iterdir())
