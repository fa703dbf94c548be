"""A tensor that reaches a kernel as a bare address is reported under the caller's name for it."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from cutlass.cute.runtime import from_dlpack

from kernellib import audit
from tests.audit import cute_kernels

POKE = audit.cuda_kernel("struct Pair { int* a; int* b; };\n__global__ void poke(Pair pair) { pair.b[4] = 0; }", "poke")


class Operands(NamedTuple):
    out: torch.Tensor
    table: torch.Tensor
    index: torch.Tensor


@dataclass(slots=True)
class Cache:
    layers: list


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("slots", integers())

    @property
    def costly(self):
        raise AssertionError("the search for a name ran the holder's code")


def integers():
    return torch.empty(4, dtype=torch.int32, device="cuda")


def test_a_field_of_a_named_tuple_in_cute_dsl(run_case):
    def case():
        operands = Operands(
            torch.empty(4, 64, device="cuda"),
            torch.empty(9, 64, device="cuda"),
            torch.randint(10, (4,), dtype=torch.int32, device="cuda"),
        )
        cute_kernels.gather(*(from_dlpack(each) for each in operands))

    fault = run_case(case, "fault").findings[0]
    assert (fault.tensor, fault.witness.loaded[0].tensor) == ("operands.table", "operands.index")


@pytest.mark.parametrize(
    ("make", "take", "name"),
    [
        (lambda: {"keys": integers()}, lambda it: it["keys"], "state['keys']"),
        (Layer, lambda it: it.slots, "state.slots"),
        (
            lambda: Cache([None, Operands(None, integers(), None)]),
            lambda it: it.layers[1].table,
            "state.layers[1].table",
        ),
        (lambda: [integers()], lambda it: it[0], "pair.1"),
    ],
)
def test_a_tensor_inside_a_container_in_cuda(run_case, make, take, name):
    def case():
        state = make()
        POKE(1, 1, (integers(), take(state)))

    assert run_case(case, "fault").findings[0].tensor == name
