"""The simulation must leave in each tensor what a card would."""

import numpy as np
import pytest
import triton
import triton.language as tl

from kernellib.audit.analysis.simulation.memory import Memory
from kernellib.audit.analysis.simulation.running import simulate
from tests.audit.analysis.instruction_set import instruction_launch
from tests.audit.analysis.launching import known, launch, ptx_launch, tensor


def simulated(record, name="out", dtype=np.int32):
    """The tensor's elements afterwards, with None for those that are unknown."""
    integers = [it.storage for it in record.tensors if "int" in it.dtype]
    memories = {it.address: Memory(it.nbytes, it.contents) for it in integers}
    if simulate(record, memories) is None:
        return None
    memory = memories[next(it.storage.address for it in record.tensors if it.name == name)]
    values, unknown = (it[: memory.nbytes].view(dtype).tolist() for it in (memory.data, memory.unknown))
    return [None if doubt else value for value, doubt in zip(values, unknown, strict=True)]


def test_instructions_give_what_the_isa_says():
    n_followed = 0
    for seed in range(300):
        record, expected = instruction_launch(seed)
        out = tensor(expected[-1] + 1, "int8")
        record = ptx_launch(record.ptx, record.grid, record.block[0], out=out, table=record.tensors[1])
        memories = {it.storage.address: Memory(it.storage.nbytes, it.storage.contents) for it in record.tensors}
        if simulate(record, memories) is not None:
            assert np.flatnonzero(memories[out.address].data).tolist() == expected, seed
            n_followed += 1
    assert n_followed > 100


@triton.jit
def across_threads(out, source, KIND: tl.constexpr):
    places = tl.program_id(0) * 256 + tl.arange(0, 256)
    values = tl.load(source + places)
    if KIND == "sort":
        values = tl.sort(values)
    elif KIND == "scan":
        values = tl.cumsum(values, 0)
    elif KIND == "reduce":
        values = values * tl.sum(values) + tl.max(values) - tl.argmin(values, 0)
    elif KIND == "transpose":
        values = tl.reshape(tl.trans(tl.reshape(values, (16, 16))), (256,))
    else:
        values = tl.histogram(values + 50, 256)
    tl.store(out + places, values)


REFERENCES = {
    "sort": np.sort,
    "scan": np.cumsum,
    "reduce": lambda row: row * row.sum() + row.max() - row.argmin(),
    "transpose": lambda row: row.reshape(16, 16).T.ravel(),
    "histogram": lambda row: np.bincount(row + 50, minlength=256),
}


@pytest.mark.parametrize("kind", REFERENCES)
def test_values_cross_threads_and_warps(kind):
    rows = np.random.default_rng(0).integers(-50, 50, (3, 256))
    record = launch(across_threads, 3, tensor(768, "int32"), known(rows.ravel()), num_warps=2, KIND=kind)
    assert simulated(record) == np.concatenate([REFERENCES[kind](row) for row in rows]).tolist()


@triton.jit
def count_steps(out, starts):
    value, n_steps = tl.load(starts + tl.program_id(0)), 0
    while value > 1:
        value, n_steps = tl.where(value % 2 == 0, value // 2, 3 * value + 1), n_steps + 1
    tl.store(out + tl.program_id(0), n_steps)


def test_each_program_leaves_a_loop_in_its_own_time():
    assert simulated(launch(count_steps, 4, tensor(4, "int32"), known([1, 6, 27, 2]))) == [0, 8, 111, 1]


def test_a_branch_on_an_unknown_value_ends_the_run():
    assert simulated(launch(count_steps, 4, tensor(4, "int32"), tensor(4, "int32"))) is None


def test_an_access_outside_its_tensor_ends_the_run():
    assert simulated(launch(count_steps, 4, tensor(3, "int32"), known([1, 6, 27, 2]))) is None


@triton.jit
def take_tickets(out, counters, queues):
    places = tl.program_id(0) * 32 + tl.arange(0, 32)
    tl.store(out + places, tl.atomic_add(counters + tl.load(queues + places), 1))


def test_an_atomic_counter_gives_each_ticket_once():
    queues = np.random.default_rng(0).integers(0, 3, 96)
    record = launch(take_tickets, 3, tensor(96, "int32"), known([0, 10, 0]), known(queues))
    tickets, counts = np.array(simulated(record)), np.bincount(queues)
    for queue, first in enumerate([0, 10, 0]):
        assert sorted(tickets[queues == queue]) == list(range(first, first + counts[queue]))
    assert simulated(record, "counters") == (counts + np.array([0, 10, 0])).tolist()


@triton.jit
def round_some(out, scores):
    places = tl.arange(0, 32)
    tl.store(out + places, tl.where(places < 2, tl.load(scores + places).to(tl.int32), places))


def test_only_what_comes_from_floats_is_unknown():
    assert simulated(launch(round_some, 1, tensor(32, "int32"), tensor(32))) == [None, None, *range(2, 32)]
