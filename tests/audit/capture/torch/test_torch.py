"""Ordinary PyTorch runs unchanged, and no launch goes missing."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

from tests.audit import kernels
from tests.audit.kernels import cloned, look


def arguments(run):
    return [(it.launch.tensors[0].dtype, it.launch.tensors[0].shape) for it in run.launches]


class Clone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return cloned(x)

    @staticmethod
    def backward(ctx, grad):
        assert grad.is_cuda
        return cloned(grad + torch.zeros(grad.shape, device=grad.device), masked=False)


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda x: Clone.apply(x).sum().backward(),
        lambda x: torch.autograd.grad(Clone.apply(x), x, torch.ones_like(x)),
        lambda x: torch.utils.checkpoint.checkpoint(Clone.apply, x, use_reentrant=True).sum().backward(),
    ],
)
def test_a_fault_in_backward_is_found(run_case, differentiate):
    run = run_case(lambda: differentiate(torch.randn(100, device="cuda", requires_grad=True)), "fault")
    assert (run.launches[0].result.verdict, run.launches[-1].result.verdict) == ("clean", "fault")


def test_tensors_say_that_they_are_on_the_gpu(run_case):
    def case():
        x = torch.empty(3, 4, device=torch.device("cuda", torch.cuda.current_device()))
        assert (x.device, x.is_cuda, x.is_meta, x.get_device()) == (torch.device("cuda:0"), True, False, 0)
        assert x.type() == "torch.cuda.FloatTensor"
        assert x[1].data_ptr() == x.untyped_storage().data_ptr() + 16
        assert x.cuda() is x.to("cuda") is x.to(x) is x.to(0) is x
        assert x.cpu().device.type == "cpu"
        assert torch.ones(2).type_as(x).is_cuda
        assert torch.ones_like(x, device="cpu").is_cpu
        assert torch.cuda.LongTensor([4]).item() == 4
        assert copy.deepcopy(x).is_cuda
        look[(1,)](x)

    run_case(case)


def test_a_huge_cpu_tensor_takes_no_memory_and_moves_as_a_copy(run_case):
    def case():
        x = torch.randn(10**6, 10**6) * 2
        assert x.is_cpu
        assert x.new_zeros(3).is_cpu
        look[(1,)](x[:10].half().cuda())
        look[(1,)](x[:10].pin_memory().to("cuda", non_blocking=True))

    assert [it.launch.tensors[0].storage.nbytes for it in run_case(case).launches] == [2 * 10**7, 4 * 10**7]


def test_a_cpu_tensor_is_refused_as_on_a_gpu(run_case):
    assert "CPU tensor" in run_case(lambda: cloned(torch.empty(4)), "raised").ending.error


@pytest.mark.parametrize("move", [lambda model: model.cuda().half(), lambda model: model.to("cuda", torch.float16)])
def test_modules_move_and_train(run_case, move):
    def case():
        model = nn.Sequential(nn.Embedding(10**6, 128), nn.LayerNorm(128), nn.Linear(128, 10**6), nn.Dropout())
        model.register_buffer("table", torch.tensor([3, 1]))
        model[2].weight = model[0].weight
        optimizer = torch.optim.AdamW(model.parameters())
        move(model)
        assert model[2].weight is model[0].weight
        assert model.table.tolist() == [3, 1]
        Clone.apply(model(torch.randint(10**6, (2,), device="cuda"))).sum().backward()
        optimizer.step()
        look[(1,)](optimizer.param_groups[0]["params"][1].grad)

    assert arguments(run_case(case))[::2] == [("float16", (2, 10**6)), ("float16", (128,))]


def test_saved_inputs_load_onto_the_gpu(run_case, tmp_path):
    torch.save({"index": torch.tensor([0, 9])}, tmp_path / "inputs.pt")
    run_case(lambda: kernels.gathered(torch.load(tmp_path / "inputs.pt", map_location="cuda")["index"], 9), "fault")


def test_the_default_device(run_case):
    def case():
        with torch.device("cuda"):
            look[(1,)](nn.Linear(3, 5).weight)
        torch.set_default_device("cuda")
        try:
            assert torch.get_default_device().type == "cuda"
            kernels.gathered(torch.tensor([1, 2]) + torch.arange(2), 4)
        finally:
            torch.set_default_device(None)
        assert torch.ones(1).is_cpu

    assert len(run_case(case).launches) == 2


def test_autocast_changes_the_types_that_kernels_get(run_case):
    def case():
        layer, x = nn.Linear(8, 8).cuda(), torch.randn(2, 8, device="cuda")
        with torch.autocast("cuda", dtype=torch.bfloat16):
            for result in (layer(x), x @ x.T, layer(x).softmax(-1)):
                look[(1,)](result)
        look[(1,)](layer(x))

    assert [dtype for dtype, _ in arguments(run_case(case))] == ["bfloat16", "bfloat16", "float32", "float32"]


def test_generators_streams_and_events(run_case):
    def case():
        torch.manual_seed(1)
        generator, stream = torch.Generator(device="cuda").manual_seed(0), torch.cuda.Stream()
        assert isinstance(generator, torch.Generator)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), torch.cuda.device(0), torch.inference_mode(), torch.random.fork_rng():
            index = torch.randint(5, (3,), generator=generator, device="cuda")
            kernels.gathered(index.to(torch.int32).reshape(3, 1).contiguous(), 5).record_stream(stream)
        torch.cuda.Event(enable_timing=True).record()
        torch.cuda.synchronize()

    run_case(case)


def test_launches_from_other_threads_are_seen(run_case):
    def case():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: cloned(torch.empty(5, device="cuda"), masked=False))

    run_case(case, "fault")


@torch.library.custom_op("audit_tests::on_cuda", mutates_args=(), device_types="cuda")
def on_cuda(x: torch.Tensor) -> torch.Tensor:
    return cloned(x + torch.ones(1, device=x.device), masked=False)


@torch.library.custom_op("audit_tests::anywhere", mutates_args=("out",))
def anywhere(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(on_cuda(x))


@torch.library.custom_op("audit_tests::from_nothing", mutates_args=())
def from_nothing(n: int) -> torch.Tensor:
    return cloned(torch.empty(n, device="cuda"), masked=False)


@torch.library.triton_op("audit_tests::wrapped", mutates_args=())
def wrapped(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(kernels.copy)[(1,)](out, x, 5, BLOCK=128, MASKED=False)
    return out


on_cuda.register_fake(torch.empty_like)
on_cuda.register_autograd(lambda ctx, grad: on_cuda(grad))
LIBRARY = torch.library.Library("audit_tests", "FRAGMENT")
LIBRARY.define("registered(Tensor x) -> Tensor")
LIBRARY.impl("registered", lambda x: cloned(x, masked=False), "CUDA")
LIBRARY.define("elsewhere(Tensor x) -> Tensor")
LIBRARY.impl("elsewhere", torch.empty_like, "Meta")

OPERATORS = {
    "custom_op": (lambda x: on_cuda(x), 1),
    "backward": (lambda x: on_cuda(x.requires_grad_()).sum().backward(), 2),
    "nested": (lambda x: anywhere(torch.empty_like(x), x), 1),
    "no tensors": (lambda x: from_nothing(5), 1),
    "triton_op": (lambda x: wrapped(x), 1),
    "wrap_triton": (lambda x: torch.library.wrap_triton(kernels.copy)[(1,)](x, x, 5, BLOCK=128, MASKED=False), 1),
    "Library": (lambda x: torch.ops.audit_tests.registered(x), 1),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_custom_operators_are_followed(run_case, name):
    call, n_launches = OPERATORS[name]
    assert len(run_case(lambda: call(torch.empty(5, device="cuda")), "fault").launches) == n_launches


def replay(x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cloned(x)
    graph.replay()


def swallowed(x):
    try:
        torch.ops.audit_tests.elsewhere(x)
    except BaseException:
        cloned(x)


UNSEEN = {
    "no CUDA implementation": swallowed,
    "another GPU library": lambda x: x.__dlpack__(),
    "another GPU": lambda x: x.__cuda_array_interface__,
    "CUDA graph": replay,
}


@pytest.mark.parametrize("reason", UNSEEN)
def test_what_cannot_be_followed_is_undecided(run_case, reason):
    call = UNSEEN[reason]
    (gap,) = run_case(lambda: call(cloned(torch.empty(5, device="cuda"))), "undecided").gaps
    assert reason in gap.reason
    assert gap.file == __file__


def test_the_data_of_a_parameter_can_be_read_and_written(run_case):
    def case():
        layer = torch.nn.Linear(4, 4).to("cuda")
        layer.weight.data.copy_(torch.ones(4, 4))
        assert layer.weight.data.is_cuda
        assert layer.weight.data.sum().item() == 16

    run_case(case, "no launch")
