"""A scheduler warp sends tile numbers to the other warps, through a ring of slots in shared memory."""

import re

import pytest
import torch

from kernellib import audit
from tests.audit.checks.pipeline_kernels import HELPERS

# Each word in capitals is a part that a test may change.
SOURCE = """
__global__ void CLUSTER k(float* out, const int* order, int n) {
    __shared__ int slots[SLOTS];
    __shared__ Barrier full[SLOTS], empty[SLOTS];
    int t = threadIdx.x;
    if (t == 0) for (int s = 0; s < SLOTS; ++s) { init(full + s, 1); init(empty + s, 64); }
    __syncthreads();
    auto send = [&](int i, int tile) {
        UNTIL_EMPTY;
        slots[i % SLOTS] = tile;
        AFTER_STORE;
        arrive(full + i % SLOTS);
    };
    auto receive = [&](int i) {
        wait(full + i % SLOTS, i / SLOTS & 1);
        int tile = slots[READ_AT];
        arrive(empty + i % SLOTS);
        return tile;
    };
    if (t == 64) {
        int i = 0;
        SCHEDULER;
    } else if (t < 64) {
        WORKER;
    }
}"""
NO_UNROLLING = '_Pragma("unroll 1")'
RIGHT = {
    "CLUSTER": "",
    "SLOTS": 2,
    "UNTIL_EMPTY": "wait(empty + i % SLOTS, (i / SLOTS & 1) ^ 1)",
    "AFTER_STORE": "",
    "READ_AT": "i % SLOTS",
    "SCHEDULER": "for (int tile = blockIdx.x; tile < n; tile += STEP) send(i++, TILE); send(i, -1)",
    "STEP": "gridDim.x",
    "TILE": "tile",
    "WORKER": "for (int i = 0, tile; (tile = receive(i)) >= 0; ++i) out[tile * 64 + t] = i",
}
PAST_THE_END = {
    "SCHEDULER": "for (int tile = blockIdx.x; ; tile += STEP) { send(i++, tile); if (tile >= n) break; }",
    "WORKER": "for (int i = 0, tile; (tile = receive(i)) < n; ++i) out[tile * 64 + t] = i",
}
COUNTED = {"WORKER": "for (int i = 0; blockIdx.x + i * gridDim.x < n; ++i) out[receive(i) * 64 + t] = i"}
ONE_MESSAGE = {"SCHEDULER": "send(0, n - 1 - blockIdx.x)", "WORKER": "out[receive(0) * 64 + t] = 0"}


def case(n=50, room=None, **changes):
    source = SOURCE
    for _ in range(3):
        source = re.sub(r"\b[A-Z_]{4,}\b", lambda word: str((RIGHT | changes).get(word[0], word[0])), source)

    def launch():
        out = torch.empty(room or n, 64, device="cuda")
        order = torch.arange(n - 1, -1, -1, device="cuda", dtype=torch.int32)
        audit.cuda_kernel(HELPERS + source, "k")(4, 96, out, order, n)

    return launch


SCHEDULES = {
    "a last message of -1": {},
    "a last tile past the end": PAST_THE_END,
    "a worker that counts for itself": COUNTED,
    "one message": ONE_MESSAGE,
    "one slot": {"SLOTS": 1},
    "three slots": {"SLOTS": 3},
    "tiles in reverse": {"TILE": "n - 1 - tile"},
    "tiles from a table": COUNTED | {"TILE": "order[tile]"},
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_tile_number_reaches_the_workers(run_case, name):
    run_case(case(**SCHEDULES[name]))
    fault = run_case(case(room=49, **SCHEDULES[name]), "fault").findings[0]
    assert (fault.kind, fault.tensor) == ("out-of-bounds", "out")


def test_a_tile_that_two_blocks_get_is_a_race(run_case):
    fault = run_case(case(STEP="gridDim.x - 1"), "fault").findings[0]
    assert (fault.kind, fault.tensor) == ("race", "out")


@pytest.mark.parametrize(
    "changes",
    [
        {"AFTER_STORE": "((volatile int*)slots)[i % SLOTS] = tile + 1"},
        {"AFTER_STORE": "if (i == 5) atomicAdd(slots + i % SLOTS, 1000)"},
        {"AFTER_STORE": "if (i == 5) ((volatile char*)(slots + i % SLOTS))[1] = 9"},
        {"SCHEDULER": "send(i++, n); " + RIGHT["SCHEDULER"]},
        {"READ_AT": "(i + 1) % SLOTS"},
        {"UNTIL_EMPTY": ""},
    ],
)
def test_a_message_other_than_the_expected_one_is_never_clean(run_case, changes):
    assert run_case(case(**COUNTED, **changes), None).outcome in ("fault", "undecided")


def test_a_message_that_is_overwritten_before_anyone_may_read_it_is_no_fault(run_case):
    # The first of each two stores is out of range. Only the order of the barriers shows that no load finds it.
    scheduler = (
        "for (; i < 8; ++i) { if (i % 2 == 0) wait(empty, (i / 2 & 1) ^ 1);"
        " *(volatile int*)slots = i % 2 ? blockIdx.x * 4 + i / 2 : 1000; if (i % 2) arrive(full); }"
    )
    worker = "for (int i = 0; i < 4; ++i) out[receive(i) * 64 + t] = i"
    changes = {"SLOTS": 1, "SCHEDULER": f"{NO_UNROLLING} {scheduler}", "WORKER": f"{NO_UNROLLING} {worker}"}
    assert run_case(case(**changes), None).outcome in ("clean", "undecided")
