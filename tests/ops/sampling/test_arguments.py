import numpy as np
import pytest
import torch

import kernellib
from kernellib.ops import sampling
from tests.ops.sampling.rows import every_backend

PROBS = torch.full((3, 8), 0.125)
TAKERS = [
    ("top_k", lambda value: sampling.top_k_sampling_from_probs(PROBS, value)),
    ("top_p", lambda value: sampling.top_p_sampling_from_probs(PROBS, value, torch.zeros(5).int())),
    ("min_p", lambda value: sampling.min_p_sampling_from_probs(PROBS, value)),
    ("top_k", lambda value: sampling.top_k_top_p_sampling_from_probs(PROBS, value, 0.5)),
    ("top_p", lambda value: sampling.top_k_top_p_sampling_from_logits(PROBS, 2, value)),
    ("top_k", lambda value: sampling.top_k_renorm_probs(PROBS, value)),
    ("top_p", lambda value: sampling.top_p_renorm_probs(PROBS, value)),
    ("top_k", lambda value: sampling.top_k_mask_logits(PROBS, value)),
    ("temperature", lambda value: sampling.softmax(PROBS, value)),
    ("temperature", lambda value: sampling.sample(PROBS, temperature=value)),
]


@pytest.mark.parametrize(("name", "call"), TAKERS)
def test_a_parameter_has_one_value_for_each_row(name, call):
    call(torch.ones(3, dtype=torch.int32))  # A plan for the good shape must not let the others through.
    for shape, phrase in [
        ((), f"{name} is a 0-dimensional tensor"),
        ((3, 1), f"{name} is a 2D tensor"),
        ((3, 1, 1), f"{name} is a 3D tensor"),
        ((1,), f"batch size mismatch: {name} has length 1; .* 3 rows"),
        ((5,), f"batch size mismatch: {name} has length 5; .* 3 rows"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            call(torch.ones(shape, dtype=torch.int32))
    with pytest.raises(ValueError, match=f"{name} is on meta; expected cpu"):
        call(torch.ones(3, dtype=torch.int32, device="meta"))
    for wrong in ([1, 1, 1], "1", True):
        with pytest.raises(ValueError, match=f"{name} is .*; expected a"):
            call(wrong)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"top_k": torch.ones(3)}, "top_k has dtype torch.float32"),
        ({"top_k": torch.tensor([1, 2]).numpy()}, "top_k is array"),
        ({"top_k": 2.5}, "top_k is 2.5; expected a whole number"),
        ({"top_p": torch.ones(3).bool()}, "top_p has dtype torch.bool"),
        ({"top_p": 0}, "top_p is 0.0; expected more than 0"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"top_p": float("nan")}, "top_p is nan"),
        ({"min_p": -0.1}, "min_p is -0.1"),
        ({"min_p": 2}, "min_p is 2.0"),
        ({"temperature": -1}, "temperature is -1.0"),
        ({"temperature": float("inf")}, "temperature is inf"),
        ({"logits": PROBS[0]}, r"logits has shape \[8\]"),
        ({"logits": PROBS[0, 0]}, r"logits has shape \[\]"),
        ({"logits": PROBS.double()}, "logits has dtype torch.float64"),
        ({"logits": PROBS.numpy()}, "logits is a ndarray"),
        ({"logits": PROBS[:, :0]}, "logits has 0 tokens a row"),
        ({"logits": torch.zeros(1).expand(1, 2**22 + 1)}, "expected 1 to 4,194,304"),
        ({"logits": PROBS * float("nan"), "check_nan": True}, "logits contains NaN"),
        ({"indices": torch.zeros(2)}, "indices has dtype torch.float32"),
        ({"indices": torch.zeros(2, 1).int()}, r"indices has shape \[2, 1\]"),
        ({"indices": [0]}, "indices is a list"),
        ({"seed": 1, "offset": torch.zeros(1).long()}, "two ints or two tensors"),
        ({"seed": torch.zeros(1).long(), "offset": 0}, "two ints or two tensors"),
        ({"seed": torch.zeros(1).int()}, "seed has dtype torch.int32"),
        ({"seed": torch.tensor(1)}, r"seed has shape \[\]"),
        ({"seed": torch.zeros(2).long()}, "seed has length 2; expected 1, or one for each of the 3"),
        ({"seed": 2**64}, "fits 64 bits"),
        ({"seed": 1.5}, "seed is 1.5"),
        ({"offset": 4}, "offset came without seed"),
        ({"generator": 5}, "generator is a int"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        sampling.sample(**{"logits": PROBS} | arguments)


def test_options_that_do_not_exist():
    with pytest.raises(ValueError, match="filter_apply_order is 'top_p_first'"):
        sampling.top_k_top_p_sampling_from_probs(PROBS, 2, 0.5, filter_apply_order="top_p_first")
    with pytest.raises(ValueError, match="enable_pdl"):
        sampling.softmax(PROBS, enable_pdl=True)
    with kernellib.backend("cute"), pytest.raises(ValueError, match="'cute' back end"):
        sampling.sample(PROBS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"top_p": torch.tensor([0.5, 0.0, 1.0])}, r"top_p\[1\] is 0.0"),
        ({"temperature": torch.tensor([0.0, 1.0, -1.0])}, r"temperature\[2\] is -1.0"),
        ({"min_p": torch.tensor([float("nan"), 0, 0])}, r"min_p\[0\] is nan"),
        ({"indices": torch.tensor([-1, 3])}, r"indices\[1\] is 3"),
    ],
)
def test_checked_reads_the_values(arguments, message):
    sampling.sample(PROBS, **arguments)
    with kernellib.checked(), pytest.raises(ValueError, match=message):
        sampling.sample(PROBS, **arguments)


def test_numpy_numbers_are_numbers():
    logits = torch.arange(8.0)[None]
    assert sampling.sample(logits, top_k=np.int64(1), top_p=np.float32(0.5), seed=np.uint64(1)).tolist() == [7]


@every_backend
def test_empty_batches(backend, device):
    probs, none = PROBS.to(device), torch.zeros(0, dtype=torch.int64, device=device)
    with kernellib.backend(backend):
        assert sampling.sample(probs[:0], top_k=none).shape == (0,)
        assert sampling.sampling_from_probs(probs, none).shape == (0,)
        assert sampling.top_p_renorm_probs(probs[:0], 0.5).shape == (0, 8)
        _, valid = sampling.sampling_from_probs(probs[:0], torch.tensor([0], device=device), return_valid=True)
        assert valid.tolist() == [False]
