import re

import pytest
import torch

import kernellib
from kernellib.ops import gdn
from tests.ops.gdn.calls import decode, indices, make_call

POOL = "initial_state"
READS = "initial_state_indices"
WRITES = "output_state_indices"
BUFFER = "intermediate_states_buffer"


def small_call(tokens=2, slots=(2, 0)):
    return make_call(slots, tokens=tokens, key_heads=2, heads=4, sizes=(4, 8))


def assert_refused(function, call, change, message):
    pool = call[POOL]
    before = pool.clone()
    with pytest.raises(ValueError, match=re.escape(message)):
        function(**call | change)
    assert torch.equal(pool, before)


BAD_DECODE = {
    "q has dtype torch.float32; expected torch.bfloat16 or torch.float16": lambda c: {"q": c["q"].float()},
    "q has shape [2, 2, 8]; expected [B, T, H, K]": lambda c: {"q": c["q"][:, 0]},
    "q is a list; expected a tensor": lambda c: {"q": [1.0]},
    "k is None; expected a tensor": lambda c: {"k": None},
    "k has shape [2, 2, 1, 8]; expected [B=2, T=2, H=2, K=8]": lambda c: {"k": c["k"][:, :, :1]},
    "k is on meta; expected cpu, where q is": lambda c: {"k": c["k"].to("meta")},
    "v has shape [1, 2, 4, 4]; expected [B=2, T=2, HV, V]": lambda c: {"v": c["v"][:1]},
    "a has shape [2, 4]; expected [B=2, T=2, HV=4]": lambda c: {"a": c["a"][:, 0]},
    "b has dtype torch.int32": lambda c: {"b": c["b"].int()},
    "A_log has dtype torch.bfloat16; expected torch.float32": lambda c: {"A_log": c["A_log"].bfloat16()},
    "dt_bias is a ndarray": lambda c: {"dt_bias": c["dt_bias"].numpy()},
    "v has HV=4 heads; expected a multiple of q's H=3": lambda c: dict.fromkeys("qk", c["q"][:, :, [0, 1, 1]]),
    "initial_state has dtype torch.float64": lambda c: {POOL: c[POOL].double()},
    "initial_state has shape [5, 4, 8, 4]; expected [P, HV=4, V=4, K=8]": lambda c: {POOL: c[POOL].mT},
    "initial_state has strides [128, 32, 1, 4]": lambda c: {POOL: c[POOL].mT.contiguous().mT},
    "initial_state is written, but its elements overlap": lambda c: {POOL: c[POOL][:1].expand(5, -1, -1, -1)},
    "initial_state_indices has dtype torch.int16": lambda c: {READS: c[READS].short()},
    "initial_state_indices has shape [2, 1]; expected [B=2]": lambda c: {READS: c[READS][:, None]},
    "initial_state_indices is a list": lambda c: {READS: [2, 0]},
    "output_state_indices has shape [3]; expected [B=2]": lambda c: {WRITES: indices([0, 1, 2])},
    "only one of initial_state and initial_state_indices": lambda c: {READS: None},
    "state and initial_state are both given": lambda c: {"state": c[POOL][:2]},
    "state and initial_state are both None": lambda c: {POOL: None, READS: None},
    "state has shape [5, 4, 4, 8]; expected [B=2,": lambda c: {"state": c[POOL], POOL: None, READS: None},
    "output_state_indices is given with state": lambda c: {"state": c[POOL], POOL: None, READS: None, WRITES: c[READS]},
    "output has shape [2, 2, 4, 5]": lambda c: {"output": torch.empty(2, 2, 4, 5)},
    "output is written, but its elements overlap": lambda c: {"output": torch.empty(4).expand(2, 2, 4, 4)},
    "expected room for B=2 requests of T=2 tokens": lambda c: {BUFFER: torch.empty(2, 1, 4, 4, 8)},
    "buffer has shape [1, 2, 4, 4, 8]": lambda c: {BUFFER: torch.empty(1, 2, 4, 4, 8)},
    "buffer has dtype torch.bfloat16; expected torch.float32": lambda c: {
        BUFFER: torch.empty(2, 2, 4, 4, 8).bfloat16()
    },
    "scale is a Tensor": lambda c: {"scale": torch.tensor(1.0)},
    "backend='rubin' is not supported": lambda c: {"backend": "rubin"},
}


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("message", BAD_DECODE)
def test_bad_argument_is_named_and_nothing_is_written(backend, message):
    call = small_call()
    with kernellib.backend(backend):
        decode(**call)  # A plan for the good call must not let the bad one through.
        assert_refused(decode, call, BAD_DECODE[message](call), message)


@pytest.mark.parametrize("change", [{"disable_state_update": True}, {BUFFER: torch.empty(2, 1, 4, 4, 8)}])
def test_options_for_several_tokens_refuse_one(change):
    assert_refused(decode, small_call(tokens=1), change, f"{next(iter(change))} is given with T=1")


TOKEN_SLOTS = {"ssm_state_indices": indices([[1, 2], [3, 4]]), "disable_state_update": False}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_replayssm": True}, "cache_replayssm, replayssm_* and verify_parents are not supported"),
        ({"verify_parents": indices([0])}, "verify_parents are not supported"),
        ({READS: None}, "initial_state_indices is None"),
        (TOKEN_SLOTS | {"disable_state_update": None}, "disable_state_update=None; it needs False"),
        (TOKEN_SLOTS | {BUFFER: torch.empty(2, 2, 4, 4, 8)}, "are both given"),
        (
            TOKEN_SLOTS | {"ssm_state_indices": indices([1, 2])},
            "ssm_state_indices has shape [2]; expected [B=2, columns]",
        ),
    ],
)
def test_bad_mtp_argument(change, message):
    assert_refused(gdn.gated_delta_rule_mtp, small_call(), change, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({READS: indices([2, 5])}, "initial_state_indices[1] is 5; expected one of the 5 slots"),
        ({WRITES: indices([9, 1])}, "output_state_indices[0] is 9"),
        ({READS: indices([2, 2])}, "initial_state_indices sends requests 0 and 1 to slot 2"),
        ({WRITES: indices([4, 4])}, "output_state_indices sends requests 0 and 1 to slot 4"),
        ({WRITES: indices([0, 1])}, "sends request 0 to slot 0, which request 1 reads"),
        ({"ssm_state_indices": indices([[1, 3], [4, 3]])}, "ssm_state_indices sends requests 0 and 1 to slot 3"),
        ({"ssm_state_indices": indices([[1, 3], [5, 4]])}, "ssm_state_indices[1, 0] is 5"),
    ],
)
def test_checked_mode_reads_the_indices(change, message):
    call = small_call() | {"disable_state_update": False}
    gdn.gated_delta_rule_mtp(**call | change)
    with kernellib.checked():
        assert_refused(gdn.gated_delta_rule_mtp, call, change, message)


def test_checked_mode_allows_padding_and_shared_reads():
    with kernellib.checked():
        output, _ = decode(**small_call(slots=(1, 1, -1, -1)), output_state_indices=indices([2, 3, 2, 1]))
    assert output.flatten(1).any(1).tolist() == [True, True, False, False]


def test_cute_backend_refuses_cpu_tensors():
    with kernellib.backend("cute"):
        assert_refused(decode, make_call(), {}, "the 'cute' back end got CPU tensors")
