import math
import re
import runpy
from pathlib import Path

import pytest
import torch

import kernellib
from kernellib import workbench
from kernellib.audit import UsageError
from kernellib.ops import fp4, gdn, moe, sampling, turboquant
from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper
from kernellib.workbench import checking, edit
from tests.workbench import kernels


def add_counts(ids, counts):
    counts += ids.bincount(minlength=5)


OWN = {
    "amplify": (kernels.amplify, lambda x: 2 * x, {"n": 100}),
    "softmax": (kernels.softmax, lambda x: x.float().softmax(-1), {"width": 100}),
    "matmul": (kernels.matmul, lambda a, b: a.double() @ b.double(), {"m": 20, "n": 24, "k": 40}),
    "count": (kernels.count, add_counts, {"n": 40}),
}


def check(name, old=None, new=None, **options):
    case, reference, sizes = OWN[name]
    edits = edit(kernels).replace(old, new) if old else None
    return workbench.check(case, reference, edits=edits, **sizes | {"audit": False} | options)


@pytest.mark.parametrize("name", OWN)
def test_right_kernels_pass(name):
    check(name).assert_passed()


@pytest.mark.parametrize(
    ("name", "old", "new", "tensor", "index", "program"),
    [
        (
            "amplify",
            "x = tl.load(x_ptr + offsets, offsets < n)",
            "x = tl.load(x_ptr + offsets, offsets < 70)",
            "out",
            (70,),
            (2, 0, 0),
        ),
        ("amplify", "mask=offsets < n", "mask=offsets < n - 1", "out", (99,), None),
        (
            "amplify",
            "    if NEGATE:",
            "    tl.store(x_ptr + offsets, 0, offsets == 40)\n    if NEGATE:",
            "x",
            (40,),
            (1, 0, 0),
        ),
        ("softmax", 'float("-inf")', "0.0", "out", (0, 0), (0, 0, 0)),
        ("matmul", "range(0, K, TILE)", "range(0, K - TILE + 1, TILE)", "c", (0, 0), (0, 0, 0)),
        (
            "matmul",
            "total, (rows < M) & (columns < N)",
            "total, (rows < M) & (rows * N + columns < M * N)",
            "c",
            (1, 0),
            (0, 1, 0),
        ),
        ("count", "tl.atomic_add", "tl.atomic_max", "counts", (0,), ...),
    ],
    ids=["load mask", "store mask", "clobbered input", "padding", "dropped tail", "spilt row", "in place"],
)
def test_a_mistake_is_located(name, old, new, tensor, index, program):
    result = check(name, old, new)
    wrong = result.values.first_wrong
    assert (result.failed, result.passed, wrong.tensor, wrong.index) == (True, False, tensor, index)
    assert wrong.stored == (program is not None)
    assert program in (wrong.program, ...)
    assert (
        wrong.source.startswith(("tl.store", "tl.atomic")) if wrong.stored else "Nothing stored out[99]" in str(result)
    )


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (0, torch.float32),
        (math.nan, torch.float32),
        (-1, torch.int32),
        (255, torch.uint8),
        (85, torch.uint8),
        (1, torch.bool),
    ],
)
def test_an_unwritten_element_never_passes_by_luck(value, dtype):
    def result(stored):
        expected = torch.tensor([1] + [value] * 7).to(dtype)
        return workbench.check(kernels.fill, lambda: expected, audit=False, stored=stored, value=value, dtype=dtype)

    assert result(7).passed
    wrong = result(6).values.first_wrong
    assert (wrong.index, wrong.n_wrong, wrong.stored) == ((7,), 1, False)


def test_a_small_error_that_leans_one_way_is_not_taken_for_rounding():
    wrong = check("softmax", "e / tl.sum(e)", "e / tl.sum(e) * 1.01").values.first_wrong
    assert wrong.drift == pytest.approx(0.01, abs=0.001)
    assert check("softmax", "e / tl.sum(e)", "e / tl.sum(e) * 1.01", rtol=0.02).passed


def test_a_stray_lane_fails_even_where_the_values_are_right():
    result = check("amplify", ", mask=offsets < n", "")
    assert (result.values.verdict, result.values.wrong) == ("failed", ())
    assert result.values.strays[0].counts["out-of-range"] == 28


def uninitialised(n):
    x, out = torch.empty(2, n, device="cuda")
    kernels.launch(x, out)
    return out


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (lambda: workbench.check(kernels.amplify, n=9, audit=False), "needs a reference"),
        (lambda: workbench.check(uninitialised, lambda x: 2 * x, n=9, audit=False), "NaN throughout"),
        (lambda: workbench.check(kernels.count, lambda: None, n=9, audit=False), "no element to compare"),
        (lambda: workbench.check(lambda: torch.ones(3), lambda: torch.ones(3), audit=False), "launched no Triton"),
        (lambda: check("amplify", "x = -x", "x = -2 * x"), "edited lines never ran"),
    ],
)
def test_what_was_not_checked_does_not_pass(result, reason):
    result = result()
    assert (result.passed, result.failed, result.values.verdict) == (False, False, "not checked")
    assert reason in result.values.message
    assert "passed" not in str(result) + result._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": lambda y: y}, "takes y, .* It has: n, x, out"),
        ({"reference": lambda x: (x, x)}, r"returns result, and its reference result\[0\], result\[1\]"),
        ({"reference": "unedited"}, "with edits"),
        ({"n": range(9)}, "Only the auditor takes a range"),
        ({"audit": {"m": 3}}, "amplify takes n"),
        ({"audit": range(9)}, "must be False, or sizes"),
        ({"ignore": "output"}, "The outputs are: out"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        workbench.check(kernels.amplify, **{"reference": lambda x: 2 * x, "n": 9, "audit": False} | options)


def test_a_python_error_gives_its_line():
    error = check("amplify", "x * GAIN", "x * GIAN").error
    assert (error.message, error.source) == ("NameError: name 'GIAN' is not defined", "return x * GIAN")
    assert error.line == kernels.amplified.starting_line_number + 2


def test_what_only_the_compiler_refuses_gives_its_line():
    result = check("matmul", "total += tl.dot(a, b)", "total = tl.dot(a, b).to(tl.float16)", audit=None)
    assert result.error.message.startswith("It does not compile.")
    assert result.error.source == "for start in range(0, K, TILE):"
    assert (result.passed, result.addresses) == (False, None)


def test_the_auditor_searches_the_edited_kernel_and_a_fault_keeps_it_off_the_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *device: (9, 0))
    monkeypatch.setattr(checking, "time_versions", pytest.fail)
    narrow = "(0).to(tl.int64) * BLOCK", "(0) * BLOCK"
    searched = check("amplify", *narrow, audit={"n": range(2**31 - 1, 2**31 + 3)})
    assert (searched.values.verdict, searched.addresses.first_failing) == ("passed", {"n": 2**31 + 1})
    # Here only the size to be timed has the fault.
    timed = check("amplify", *narrow, audit=None, timed={"n": 2**32})
    for result in (searched, timed):
        assert (result.passed, result.time, result.addresses.verdict) == (False, None, "fault")
        assert "is not run on the GPU" in str(result)
    assert "was not audited" in check("amplify").why_no_time


def test_a_library_kernel_is_compared_with_the_reference_in_place_too():
    def on_triton(slots):
        with kernellib.backend("triton"):
            return kernels.decode(slots)

    stale = edit(gdn).replace("if WRITE_BACK:", "if not WRITE_BACK:")
    (wrong,) = workbench.check(on_triton, edits=stale, slots=2, audit=False).values.wrong
    assert (wrong.tensor, wrong.index, wrong.stored) == ("pool", (0, 0, 0, 0), False)
    assert workbench.check(on_triton, edits=stale, slots=2, audit=False, ignore="pool").passed


def test_a_constant_that_was_assigned_directly_is_not_hidden_by_a_cached_plan(monkeypatch):
    assert workbench.check(kernels.decode, slots=2, audit=False).passed
    monkeypatch.setattr(gdn._triton_kernel, "TILE_ELEMENTS", 0)
    assert workbench.check(kernels.decode, slots=2, audit=False).error is not None


def attend():
    wrapper = BatchDecodeWithPagedKVCacheWrapper(torch.empty(2**24, dtype=torch.uint8, device="cuda"), "NHD")
    tables = (torch.tensor(each, dtype=torch.int32) for each in ([0, 1, 20], list(range(20)), [3, 9]))
    wrapper.plan(*tables, 4, 1, 128, 16, q_data_type="bfloat16")
    return wrapper.run(*(torch.randn(each, device="cuda").bfloat16() for each in ((2, 4, 128), (20, 2, 16, 1, 128))))


def store_and_attend():
    codec = turboquant.TurboQuant("4bit_nc", device="cuda")
    cache = codec.new_cache(2, 16, 1)
    codec.store(*torch.randn(2, 20, 1, 128, device="cuda").half(), cache, torch.arange(20, device="cuda"))
    table, lengths = (torch.tensor(each, device="cuda", dtype=torch.int32) for each in ([[0, 1]], [20]))
    return codec.decode(torch.randn(1, 4, 128, device="cuda").half(), cache, table, lengths)


FAMILIES = {
    "gdn": lambda: kernels.decode(2),
    "turboquant": store_and_attend,
    "sampling": lambda: sampling.top_p_renorm_probs(torch.randn(2, 500, device="cuda").softmax(-1), 0.9),
    "paged_decode": attend,
    "moe": lambda: moe.moe_fused_topk(torch.randn(3, 60, device="cuda"), 4, renormalize=True),
    "fp4": lambda: fp4.mxfp4_quantize(torch.randn(5, 96, device="cuda").bfloat16()),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_shipped_family_passes_with_the_defaults(family):
    workbench.check(FAMILIES[family], audit=False).assert_passed()


def test_sampling_is_compared_with_the_unedited_kernel():
    def draw():
        return sampling.sample(torch.randn(4, 300, device="cuda"))

    assert workbench.check(draw, "unedited", edits=edit(sampling, CHUNK_TOKENS=2048), audit=False).passed


def test_the_callers_random_numbers_are_left_alone():
    before = torch.get_rng_state()
    check("amplify")
    assert torch.equal(torch.get_rng_state(), before)


def test_source_in_a_result_stays_text():
    html = check("amplify", "amplified(x), mask=offsets < n)", "x, mask=offsets < n)  # <b>bold</b>")._repr_html_()
    assert "&lt;b&gt;bold" in html


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*OWN, "gdn"])
def test_on_a_gpu_the_values_are_checked_there_and_the_launches_are_timed(name):
    if name == "gdn":
        result = workbench.check(kernels.decode, edits=edit(gdn, TILE_ELEMENTS=2048), slots=2, timed={"slots": 64})
        assert result.time.unedited_us > 0
    else:
        result = check(name, audit=None)
    result.assert_passed()
    assert "on the GPU" in result.values.message
    assert result.time.us > 0


def test_the_examples_in_the_docs_run(tmp_path):
    # Triton reads a kernel's text from its file.
    examples = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/workbench.md").read_text(), re.DOTALL
    )
    assert examples
    (tmp_path / "examples.py").write_text("\n".join(examples))
    runpy.run_path(str(tmp_path / "examples.py"), run_name="__main__")
