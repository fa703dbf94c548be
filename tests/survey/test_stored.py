"""The stored field survey, against arithmetic done from the libraries' source and against its own file."""

import itertools

import pytest

from kernellib import stored
from kernellib.survey import plan, planted, table


def first(fails):
    return next(size for size in itertools.count(1) if fails(size))


def count_that_wraps(stride):
    """The smallest count of rows whose last starts at 2^31 or beyond."""
    return -(-(2**31) // stride) + 1


LIMITS = {
    "liger-group-norm": count_that_wraps(128 * 1024 * 1024),
    "liger-embedding": count_that_wraps(4096),
    # The last of 16 heads starts 15 score matrices in.
    "liger-multi-token-attention": first(lambda tokens: 15 * tokens**2 >= 2**31),
    "liger-neighborhood-attention": count_that_wraps(2 * 3136**2),
    "fla-hgrn": count_that_wraps(2048),
    # A program on axis y takes 64 tokens.
    "fla-token-shift": 65_535 * 64 + 1,
    "vllm-merge-attention": count_that_wraps(128 * 128),
    # The head's offset is added in int32 too, so the last token's end counts.
    "vllm-encoder-attention": first(lambda tokens: tokens * 16 * 80 > 2**31),
    "vllm-logit-statistics": count_that_wraps(128_256),
    "vllm-int8-linear": count_that_wraps(4096),
    # The last of 8 splits starts 7 outputs in.
    "vllm-awq-linear": first(lambda tokens: 7 * tokens * 28_672 >= 2**31),
    "sglang-merge-attention": count_that_wraps(128 * 128),
    "sglang-grok-layer": count_that_wraps(2 * 32_768),
    "sglang-gemma-norms": count_that_wraps((16 + 2 * 8) * 256),
    "sglang-gates": count_that_wraps(2048),
    "sglang-quantisation": count_that_wraps(7168),
    "sglang-logit-processors": count_that_wraps(256_000),
}
# Those of a case's other kernels, which have shorter rows.
LATER_LIMITS = {"sglang-grok-layer": count_that_wraps(6144), "sglang-gemma-norms": count_that_wraps(2816)}


def test_each_fault_is_where_the_arithmetic_puts_it():
    kernels = [(case["name"], it) for case in stored.load("survey")["cases"] for it in case["kernels"] if it["faults"]]
    found = {(name, *kernel["first_failing"].values()) for name, kernel in kernels}
    assert found == {*LIMITS.items(), *LATER_LIMITS.items()}


@pytest.mark.parametrize(("name", "file"), [("survey", plan.FIELD), ("survey_own", plan.OWN)])
def test_the_result_is_of_the_shipped_cases(name, file):
    fixed = {
        entry.name: {key: size for key, size in entry.sizes.items() if not isinstance(size, range)}
        for entry in plan.read_plan(file)
    }
    assert {case["name"]: case["sizes"] for case in stored.load(name)["cases"]} == fixed


def test_the_docs_give_the_stored_counts():
    result, page = stored.load("survey"), (stored.NOTEBOOKS.parent / "docs" / "survey.md").read_text()
    for row in table.package_rows(result["cases"], result["versions"]) + table.range_rows(result["cases"]):
        assert f"| {' | '.join(map(str, row.values()))} |" in page


@pytest.mark.parametrize(
    ("what", "line", "changed"),
    [
        ("cast", "    i, j = a.to(tl.int64), tl.cast(b, tl.int64).to(tl.float32)", "    i, j = (a, b.to(tl.float32))"),
        ("mask", "    x = tl.load(p, mask=m, other=0).to(tl.int64)", "    x = tl.load(p).to(tl.int64)"),
        ("atomic", "    tl.atomic_add(p, x)", "    tl.store(p, x)"),
        ("rounding", "    grid = f(triton.cdiv(n + 1, 64))", "    grid = f((n + 1) // 64)"),
        ("index row", "    tl.store(p + row * rows, x)", "    tl.store(p + 0 * rows, x)"),
    ],
)
def test_planting_changes_one_line(what, line, changed):
    assert planted.without(what, f"def f():\n{line}\n{line}", 2) == f"def f():\n{changed}\n{line}"
    with pytest.raises(ValueError, match=f"no {what} to remove"):
        planted.without(what, changed, 1)
