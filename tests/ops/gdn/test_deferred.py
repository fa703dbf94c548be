"""Deferred decode, against the plain rule in float64."""

import random

import pytest
import torch

import kernellib
from kernellib.incidents.gdn.overflow import allocate
from kernellib.ops import gdn
from kernellib.ops.gdn import _reference
from tests.ops.backends import CPU, CUTE_GPU, TRITON_GPU, every_backend, every_kernel
from tests.ops.gdn.calls import assert_close, decode, duplicate, indices, make_call

both_states = pytest.mark.parametrize("state", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
# As a share of the norm. A bf16 state is rounded to 8 bits at each flush, and each update once.
ERROR = {torch.float32: 1e-5, torch.bfloat16: 1e-2}


def assert_near(actual, expected, state):
    assert (actual.cpu().double() - expected).norm() <= ERROR[state] * expected.norm()


class Server:
    """Serves random batches from six slots, and keeps each slot's exact state after every token of its last call."""

    def __init__(self, state, sizes, device):
        self.random, self.device = random.Random(0), device
        self.call = make_call(pool_slots=6, sizes=sizes, state=state, padding=64, device=device)
        # One head forgets in a few tokens, and the other hardly at all, so that its errors could add up.
        self.call["A_log"] = torch.tensor([0.0, -9.0], device=device)
        self.pool = self.call["initial_state"]
        self.ring = gdn.UpdateRing.for_pool(self.pool)
        for stale in self.ring[:3]:
            stale.fill_(torch.nan)
        self.histories = [[each] for each in self.pool.cpu().double()]

    def accept(self, slots, rejects):
        """Keep some of each slot's last tokens, and return how many."""
        counts = [len(self.histories[slot]) - 1 for slot in slots]
        counts = [self.random.randint(0, count) if rejects else count for count in counts]
        for slot, count in zip(slots, counts, strict=True):
            self.histories[slot] = [self.histories[slot][count]]
        return counts

    def step(self, tokens):
        slots, rejects = self.random.sample(range(6), 3), self.random.random() < 0.5
        accepted = indices([*self.accept(slots, rejects), 1, 1], self.device)
        shapes = {name: (5, tokens, *self.call[name].shape[2:]) for name in "qkvab"}
        inputs = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
        call = self.call | {name: each.to(self.device) for name, each in inputs.items()}
        call["initial_state_indices"] = indices([*slots, -1, 6], self.device)
        call["output"] = torch.empty(shapes["v"], device=self.device)
        output = gdn.gated_delta_rule_decode_deferred(
            **call, ring=self.ring, num_accepted_tokens=accepted if rejects else None
        ).cpu()
        prepared = _reference.prepare(*inputs.values(), call["A_log"].cpu(), call["dt_bias"].cpu(), normalise=True)
        expected = torch.empty_like(output[:3], dtype=torch.float64)
        for n, slot in enumerate(slots):
            for t in range(tokens):
                token = (each[n, t].double() for each in prepared)
                state, expected[n, t] = _reference.delta_step(self.histories[slot][-1], *token)
                self.histories[slot].append(state)
        assert_near(output[:3], expected * self.pool.shape[3] ** -0.5, self.pool.dtype)
        assert not output[3].any()
        assert output[4].isnan().all()

    def give_to_a_new_request(self, slot):
        self.pool[slot].normal_()
        gdn.discard_updates(self.pool, self.ring, indices([slot, -1, 6], self.device))
        self.histories[slot] = [self.pool[slot].cpu().double()]

    def flush(self, slots):
        accepted = indices([*self.accept(slots, rejects=True), 1], self.device)
        gdn.flush_updates(self.pool, self.ring, indices([*slots, -1], self.device), num_accepted_tokens=accepted)
        for slot in slots:
            assert_near(self.pool[slot], self.histories[slot][0], self.pool.dtype)
        assert not self.ring.counts[slots].any()


@both_states
@pytest.mark.parametrize(
    ("backend", "device", "sizes", "steps"),
    [
        pytest.param(*CPU[0].values, (12, 20), 1000, id="reference"),
        pytest.param(*CPU[1].values, (12, 20), 24, id="interpreted"),
        pytest.param(*TRITON_GPU.values, (100, 96), 1000, id="triton", marks=TRITON_GPU.marks),
        pytest.param(*CUTE_GPU.values, (128, 128), 2000, id="cute", marks=CUTE_GPU.marks),
    ],
)
def test_a_long_run_with_padding_new_requests_and_rejected_drafts(backend, device, sizes, steps, state):
    server = Server(state, sizes, device)
    with kernellib.backend(backend):
        for step in range(steps):
            server.step(server.random.choice([1, 1, 1, server.random.randint(2, 8), 8]))
            # Slots 4 and 5 are left to run from start to end.
            if step % 17 == 16:
                server.give_to_a_new_request(server.random.randrange(4))
            if step % 23 == 22:
                server.flush(server.random.sample(range(4), 2))
        server.flush(list(range(6)))


@every_backend
@both_states
@pytest.mark.parametrize("normalise", [True, False])
def test_the_state_is_written_only_when_the_ring_is_full(backend, device, state, normalise):
    call = make_call((1, 0), tokens=8, pool_slots=2, state=state, device=device)
    call["k"] /= 8
    plain, before = duplicate(call), call["initial_state"].clone()
    ring = gdn.UpdateRing.for_pool(before)
    for step in range(3):
        assert torch.equal(call["initial_state"], before)
        stored = plain["initial_state"][1].cpu().double()
        with kernellib.backend(backend):
            output = gdn.gated_delta_rule_decode_deferred(**call, use_qk_l2norm=normalise, ring=ring, null_slot=True)
        with kernellib.backend("reference"):
            expected, _ = decode(**plain, use_qk_l2norm=normalise)
        assert_near(output[0], expected[0].cpu().double(), torch.bfloat16)
        assert ring.counts[1, 0].tolist() == [8 * (step % 2), 8]
    assert_near(call["initial_state"][1], stored, state)
    assert torch.equal(call["initial_state"][0], before[0])
    assert not output[1].any()


@pytest.mark.gpu
@both_states
@pytest.mark.parametrize("batch", [1, 9, 70])
def test_back_ends_share_a_ring_at_a_model_shape(state, batch):
    call = make_call(range(batch), key_heads=16, heads=32, pool_slots=batch, state=state, device="cuda")
    plain, ring = duplicate(call), gdn.UpdateRing.for_pool(call["initial_state"])
    plain["initial_state"] = plain["initial_state"].float()
    for step in range(40):
        for name in "qkvab":
            plain[name].copy_(call[name].normal_())
        with kernellib.backend("triton" if step % 7 == 6 else "cute"):
            output = gdn.gated_delta_rule_decode_deferred(**call, ring=ring)
        assert_near(output, decode(**plain)[0].cpu().double(), torch.bfloat16)
    gdn.flush_updates(call["initial_state"], ring, call["initial_state_indices"])
    assert_near(call["initial_state"], plain["initial_state"].cpu().double(), state)


@every_kernel
def test_counts_out_of_range_stay_inside_the_ring(backend, device):
    call = make_call((0, 2), tokens=3, pool_slots=3, device=device)
    ring = gdn.UpdateRing.for_pool(call["initial_state"])
    ring.counts[0], ring.counts[2] = 2**31 - 1, -(2**31)
    with kernellib.backend(backend):
        assert gdn.gated_delta_rule_decode_deferred(**call, ring=ring).isfinite().all()
    assert ring.counts[::2, 0].tolist() == [[0, 3], [0, 3]]
    assert not any(part[1].any() for part in ring)


@every_kernel
def test_a_slot_past_2_to_the_31_elements(backend, device):
    """The pool and the ring are parts of the same pages, as a server would lay them out."""
    call = make_call((2,), tokens=8, pool_slots=3, state=torch.bfloat16, device=device)
    near, memory = gdn.UpdateRing.for_pool(call["initial_state"]), allocate(2**31 + 2**17, torch.bfloat16, device)
    pool, keys, updates = (
        memory.as_strided(each.shape, (2**30, *each.stride()[1:]), start).copy_(each)
        for each, start in ((call["initial_state"], 0), (near.keys, 2**15), (near.updates, 2**16))
    )
    far = gdn.UpdateRing(keys, updates, near.decays.clone(), near.counts.clone())
    with kernellib.backend(backend):
        for _ in range(3):
            expected = gdn.gated_delta_rule_decode_deferred(**call, ring=near)
            assert_close(gdn.gated_delta_rule_decode_deferred(**call | {"initial_state": pool}, ring=far), expected)
    assert torch.equal(pool, call["initial_state"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_compile(device):
    def step(call, ring):
        output = gdn.gated_delta_rule_decode_deferred(**call, ring=ring)
        gdn.flush_updates(call["initial_state"], ring, call["initial_state_indices"])
        return output

    call = make_call(device=device)
    plain = duplicate(call)
    output = torch.compile(step, fullgraph=True, backend="aot_eager")(
        call, gdn.UpdateRing.for_pool(call["initial_state"])
    )
    expected, pool = decode(**plain)
    assert_close(output, expected)
    assert_close(call["initial_state"], pool)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": 9}, "T=9 tokens a request; expected at most 8"),
        ({"dtype": torch.float16}, "expected torch.bfloat16, which is the ring's key_dtype"),
        ({"pool_slots": 4}, r"ring.keys has shape \[5, 2, 16, 128\]; expected \[P=4,"),
        ({"slots": (1, 1)}, "sends requests 0 and 1 to slot 1"),
        ({"slots": (1, 5)}, r"initial_state_indices\[1\] is 5"),
    ],
)
def test_bad_arguments_change_nothing(changes, message):
    ring = gdn.UpdateRing.for_pool(make_call()["initial_state"])
    with kernellib.checked(), pytest.raises(ValueError, match=message):
        gdn.gated_delta_rule_decode_deferred(**make_call(**changes), ring=ring)
    assert not any(part.any() for part in ring)


def test_only_a_padding_request_may_have_a_negative_count():
    call = make_call((1, 0)) | {"num_accepted_tokens": indices([1, -1])}
    ring = gdn.UpdateRing.for_pool(call["initial_state"])
    with kernellib.checked():
        assert not gdn.gated_delta_rule_decode_deferred(**call, ring=ring, null_slot=True)[1].any()
        with pytest.raises(ValueError, match=r"num_accepted_tokens\[1\] is -1"):
            gdn.gated_delta_rule_decode_deferred(**call, ring=ring)
