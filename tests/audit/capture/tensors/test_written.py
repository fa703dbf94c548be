"""What torch's own operators leave written of a `torch.empty`."""

import pytest
import torch

from tests.audit.checks.test_uninitialised import empty, ints, read


def exported(x):
    x[:2] = 0
    return [x.data_ptr()]


def by_halves(x):
    x[:, :4], x[:, 4:] = 0, 1


# Each does something to a tensor of 4 x 8, which a kernel then reads whole.
WAYS = {
    "a slice is zeroed": (lambda x: x[:3].zero_(), "fault"),
    "a column is copied": (lambda x: x[:, 0].copy_(empty(4)), "fault"),
    "a slice is the output": (lambda x: torch.add(empty(8), 1, out=x[0]), "fault"),
    "a slice is random": (lambda x: x[1:].bernoulli_(), "fault"),
    "both halves are set": (by_halves, "clean"),
    "the transpose is filled": (lambda x: x.T.fill_(1), "clean"),
    "it is read first": (lambda x: (x.sum(), x[:3].zero_()), "clean"),
    "it is changed in place first": (lambda x: x[:3].mul_(2), "clean"),
    "a mask picks what to change": (lambda x: x.__setitem__(empty(4) > 0, 0), "clean"),
    "only its shape is used": (lambda x: (torch.zeros_like(x), x[:3].zero_()), "fault"),
    "known rows are all set": (lambda x: x.__setitem__(ints([3, 1, 0, 2]), 1.0), "clean"),
    "known rows are set but one": (lambda x: x.index_fill_(0, ints([3, 1, 0]).long(), 1.0), "fault"),
    "rows are permuted": (lambda x: x.index_copy_(0, torch.randperm(4, device="cuda"), empty(4, 8)), "clean"),
    "random rows are set": (lambda x: x.__setitem__(torch.randint(4, (2,), device="cuda"), 1.0), "undecided"),
    "its address is handed out": (exported, "undecided"),
}


@pytest.mark.parametrize("name", WAYS)
def test_what_an_operator_writes(run_case, name):
    def case():
        WAYS[name][0](x := empty(4, 8))
        read(x)

    run_case(case, WAYS[name][1])


def test_a_read_by_torch_gets_a_note(run_case):
    def case(n_summed):
        x = empty(4, 8)
        x[:3] = 0
        read(x[:n_summed].sum(0))

    assert not run_case(lambda: case(3)).ending.notes
    assert "elements that nothing wrote" in run_case(lambda: case(4)).ending.notes[0]
