"""Pipelines of mbarriers, named barriers and exchanges in a cluster: each right, and with one mistake at a time."""

import pytest
import torch

from kernellib import audit
from tests.audit.checks import cute_pipelines, staged_programs
from tests.audit.checks.pipeline_kernels import HELPERS, KERNELS, case

RING, COUNTED, AHEAD = "a copying warp", "stages that are counted", "one thread that fetches ahead"
EXCHANGE = "an exchange in a cluster"
PLAIN_ARRIVAL = "arrive(full + i % 3)"
AFTER_COPIES = 'asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" :: "r"(SHARED(full + i % 3)));'
RIGHT = {
    **{name: (name, {}) for name in KERNELS},
    "a hundred thousand stages": (RING, {"n": 100_000}),
    "many counted stages": (COUNTED, {"n": 5000}),
    "many stages ahead": (AHEAD, {"n": 5000}),
    "more stages in each block": (RING, {"TILES": "blockIdx.x % 20", "blocks": 100_000}),
    "more blocks than can be listed": (RING, {"TILES": "2 + blockIdx.x / 3000000", "blocks": 15_000_000}),
    "any length": (RING, {"TILES": "lengths[blockIdx.x]", "longest": 40}),
    "any length of counted stages": (COUNTED, {"TILES": "lengths[blockIdx.x]", "longest": 9}),
    "a peek before the wait": (
        RING,
        {"UNTIL_FULL": "if (!peek(full + i % 3, i / 3 & 1)) wait(full + i % 3, i / 3 & 1)"},
    ),
    "copies that hold the phase open": ("small copies", {"SIGNAL": AFTER_COPIES + PLAIN_ARRIVAL}),
    "every warp initialises the mbarriers": (RING, {"STARTERS": "t % 32 == 0"}),
    "every lane of a warp makes the bulk store": ("a bulk store", {"STORERS": "t < 32"}),
    "no stage is used twice": (RING, {"UNTIL_EMPTY": "", "n": 3}),
    "an unwritten stage that is not used": (RING, {"STAGE": "i % 3][t]; float other = ring[2", "n": 1}),
}
FAULTY = {
    "a read without a wait": (RING, {"UNTIL_FULL": ""}, "race"),
    "a peek in place of a wait": (RING, {"UNTIL_FULL": "peek(full + i % 3, i / 3 & 1)"}, "race"),
    "a refill without a wait": (RING, {"UNTIL_EMPTY": "", "n": 4}, "race"),
    "a refill in one block of many": (
        RING,
        {"UNTIL_EMPTY": "", "TILES": "3 + (blockIdx.x == 777)", "blocks": 999},
        "race",
    ),
    "a refill in the middle of more blocks than can be listed": (
        RING,
        {"UNTIL_EMPTY": "", "TILES": "3 + (blockIdx.x == 7654321)", "blocks": 15_000_000},
        "race",
    ),
    "a refill at one length": (RING, {"UNTIL_EMPTY": "", "TILES": "lengths[blockIdx.x]", "longest": 4}, "race"),
    "a wait that is left out once": (
        RING,
        {"UNTIL_FULL": "if (i != 7001) wait(full + i % 3, i / 3 & 1)", "n": 9000},
        "race",
    ),
    "a release before the read": (
        RING,
        {"UNTIL_FULL": "wait(full + i % 3, i / 3 & 1); arrive(empty + i % 3)", "RELEASE": ""},
        "race",
    ),
    "the other parity": (RING, {"UNTIL_FULL": "wait(full + i % 3, ~(i / 3) & 1)"}, "race"),
    "a parity that stays": (COUNTED, {"FLIP": ""}, "race"),
    "a parity that starts again": (COUNTED, {"RESTART": "parity = 0", "n": 3}, "race"),
    "a parity that starts again with each request": (
        "a share of the batch",
        {"UNTIL_FULL": "wait(full + i % 3, (i - turn) / 3 & 1)", "blocks": 7},
        "race",
    ),
    "a wait that one request of one block leaves out": (
        "a share of the batch",
        {"UNTIL_FULL": "if (request != 30 || i != turn) wait(full + i % 3, i / 3 & 1)", "blocks": 7},
        "race",
    ),
    "the next stage": (RING, {"STAGE": "(i + 1) % 3"}, "race"),
    "the release of another stage": (RING, {"RELEASE": "arrive(empty + (i + 1) % 3)"}, "barrier"),
    "half the bytes": (RING, {"BYTES": 256}, "race"),
    "the bytes of one copy of two": (COUNTED, {"BYTES": 256}, "race"),
    "twice the bytes": (RING, {"BYTES": 1024}, "barrier"),
    "too few readers": (RING, {"READERS": 96}, "race"),
    "one reader": (RING, {"READERS": 1}, "race"),
    "too few warps": (COUNTED, {"READERS": 3}, "race"),
    "too many readers": (RING, {"READERS": 160}, "barrier"),
    "a producer that waits first": (RING, {"UNTIL_EMPTY": "wait(empty + i % 3, i / 3 & 1)"}, "barrier"),
    "a lane that speaks for its warp": (COUNTED, {"LANES_DONE": ""}, "race"),
    "no barrier after the initialisation": (RING, {"READY": ""}, "race"),
    "an initialisation by every warp, and no barrier": (
        RING,
        {"STARTERS": "t % 32 == 0", "READY": "__syncwarp()"},
        "race",
    ),
    "no barrier before the refill": (AHEAD, {"ALL_DONE": ""}, "race"),
    "an arrival that does not wait for the copies": ("small copies", {"SIGNAL": PLAIN_ARRIVAL}, "race"),
    "a named barrier a lap late": ("named barriers", {"LEAD": 4}, "race"),
    "an arrival in place of a wait": ("named barriers", {"TAKE": "arrive"}, "race"),
    "a partner in the other half": ("a barrier for each half", {"PARTNER": 64}, "race"),
    "one number for both halves": ("a barrier for each half", {"NUMBER": 1}, "race"),
    "a count for more threads than come": ("a barrier for each half", {"THREADS": 96}, "barrier"),
    "a source that is still being stored": ("a bulk store", {"PENDING": 2}, "race"),
    "a store before the tile is filled": ("a bulk store", {"FILLED": ""}, "race"),
    "a tile that is partly filled": ("a bulk store", {"WRITERS": 100}, "uninitialised"),
    "a stage that is never filled": (RING, {"STAGE": 2, "n": 2}, "uninitialised"),
    "one phase for two steps": ("libcu++", {"AGAIN": ""}, "race"),
    "one mailbox": (EXCHANGE, {"BOX": 0}, "race"),
    "one place for both senders": (EXCHANGE, {"SENDER": 0}, "uninitialised"),
    "the bytes of one block": (EXCHANGE, {"BYTES": 16}, "race"),
    "a neighbour that may not have started": (EXCHANGE, {"READY": "__syncthreads()"}, "race"),
    "a store through a pointer that may not have landed": (
        "a pointer into a neighbour",
        {"READY": "__syncthreads()"},
        "race",
    ),
    "a pointer to the neighbour's own row": ("a pointer into a neighbour", {"SENDER": "blockIdx.x % 2 ^ 1"}, "race"),
    "a pointer into the block itself": ("a pointer into a neighbour", {"RECEIVER": "blockIdx.x % 2"}, "uninitialised"),
    "a neighbour that may not have stored": ("a neighbour's memory", {"READY": "__syncthreads()"}, "race"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_pipeline_is_proved(run_case, name):
    kernel, changes = RIGHT[name]
    run_case(case(kernel, **changes))


@pytest.mark.parametrize("name", FAULTY)
def test_a_mistake_is_a_fault(run_case, name):
    kernel, changes, kind = FAULTY[name]
    assert run_case(case(kernel, **changes), "fault").findings[0].kind == kind


def test_the_run_of_one_launch_serves_another_only_if_its_blocks_do_the_same(run_case):
    """All these launches have the same code, whose fourth stage overwrites the first."""
    for longest, outcome in ((3, "clean"), (4, "fault"), (2, "clean"), (5, "fault")):
        run_case(case(RING, UNTIL_EMPTY="", TILES="lengths[blockIdx.x]", longest=longest), outcome)


def test_a_pipeline_of_cute_dsl_is_proved(run_case):
    run_case(cute_pipelines.case)


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        *((it, "race") for it in ("no wait", "the other parity", "an early release", "too few readers")),
        ("twice the bytes", "barrier"),
    ],
)
def test_a_mistake_in_cute_dsl_is_a_fault(run_case, mistake, kind):
    assert run_case(lambda: cute_pipelines.case(mistake), "fault").findings[0].kind == kind


def test_a_warp_that_arrives_and_then_waits_counts_twice(run_case):
    early = 'if (i == 0) asm volatile("bar.arrive 5, 256;"); if (i == 0) asm volatile("bar.sync 5, 256;"); total'
    run_case(case("named barriers", TOTAL=early))


@pytest.mark.parametrize(("step", "outcome"), [(128, "clean"), (64, "fault")])
def test_a_later_kernel_takes_its_places_from_integers_in_a_workspace_of_floats(run_case, step, outcome):
    source = f"""{HELPERS}
    __global__ void note(float* workspace) {{
        __shared__ Barrier unused;
        if (threadIdx.x == 0) init(&unused, 1);
        if (threadIdx.x == 0) ((int*)workspace)[blockIdx.x] = (3 - blockIdx.x) * {step};
    }}
    __global__ void merge(float* out, const float* workspace, const float* x) {{
        out[((const int*)workspace)[blockIdx.x] + threadIdx.x] = x[blockIdx.x * 128 + threadIdx.x];
    }}"""

    def launches():
        workspace, x = torch.empty(100, device="cuda"), torch.randn(512, device="cuda")
        audit.cuda_kernel(source, "note")(4, 32, workspace)
        audit.cuda_kernel(source, "merge")(4, 128, torch.empty_like(x), workspace, x)

    assert [it.kind for it in run_case(launches, outcome).findings] == ["race"] * (outcome == "fault")


def test_an_unwritten_value_that_a_branch_replaces_is_no_fault(run_case):
    masked = """wait(full + i % 3, i / 3 & 1);
        float spare = ring[2][t];
        if (n < 3) asm volatile("mov.f32 %0, 0f00000000;" : "+f"(spare));
        out[1024 + blockIdx.x * 128 + t] = spare"""
    assert run_case(case(RING, UNTIL_FULL=masked, n=1), None).outcome in ("clean", "undecided")


def test_a_race_names_the_copy_and_the_read_of_one_stage(run_case):
    findings = run_case(case(RING, UNTIL_EMPTY="", n=4), "fault").findings
    finding = next(it for it in findings if it.race.second.operation == "load")
    copy, read = finding.race.first, finding.race.second
    assert (copy.operation, copy.witness.thread[0], read.operation) == ("store", 128, "load")
    assert finding.race.offset_bytes == 4 * (127 - read.witness.thread[0])


def test_a_hang_gives_the_counts(run_case):
    assert "only 128 of its 160 arrivals" in run_case(case(RING, READERS=160), "fault").findings[0].message
    assert "512 bytes more" in run_case(case(RING, BYTES=1024), "fault").findings[0].message


def test_a_wait_that_depends_on_floats_is_not_proved(run_case):
    run = run_case(case(RING, UNTIL_FULL="if (x[i] > 0) wait(full + i % 3, i / 3 & 1)"), "undecided")
    assert "floating-point data" in run.gaps[0].reason


@pytest.mark.parametrize("first_seed", range(0, 40, 20))
def test_random_pipelines_agree_with_every_interleaving(first_seed):
    for seed in range(first_seed, first_seed + 20):
        possible, verdict, faults = staged_programs.compare(seed)
        assert possible is None or faults <= possible, seed
        assert verdict != "clean" or not possible, seed
        assert verdict == "clean" or seed % 4, "a pipeline without a change is right"
