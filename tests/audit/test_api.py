"""The Python interface, from a case to its report."""

import functools
import json
import subprocess
import sys
import textwrap
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch
import triton
import triton.language as tl

from kernellib import audit
from tests.audit.kernels import cloned, gathered

FIRST_BAD_SLOT = 2**31 // 64


def pool(slots):
    gathered(torch.randint(slots, (4,), dtype=torch.int32, device="cuda"), slots)


@pytest.fixture(scope="module")
def overflow():
    return audit.check(pool, slots=range(1, 10**8))


def test_the_search_finds_the_size_and_the_line(overflow):
    fault = overflow.faults[0]
    assert (overflow.verdict, overflow.first_failing) == ("fault", {"slots": FIRST_BAD_SLOT + 1})
    assert (fault.kind, fault.kernel, fault.tensor) == ("overflow", "gather_rows", "table")
    assert overflow.search.tried[FIRST_BAD_SLOT] == "clean"


def test_the_text_has_what_a_fix_needs(overflow):
    with pytest.raises(AssertionError) as failure:
        overflow.assert_clean()
    text = " ".join(str(failure.value).split())
    assert text.startswith("FAULT pool first fails at slots=33,554,433. It is clean at 33,554,432.")
    for part in ("slot * WIDTH", "= 33,554,432", "-2,147,483,648", "table", "8.59 GB", "int64", "every smaller size"):
        assert part in text


def test_the_json_lists_the_sizes_tried(overflow):
    data = json.loads(overflow.to_json())
    assert (data["schema_version"], data["first_failing"]) == (1, overflow.first_failing)
    assert {it["size"]: it["outcome"] for it in data["search"]["tried"]} == overflow.search.tried
    assert data["findings"][0].keys() >= {"severity", "kind", "kernel", "file", "line"}
    assert "slot * WIDTH" in data["findings"][0]["source"]


def test_names_and_source_stay_text_in_html(overflow):
    markup = '"><img src=x><script>alert(1)</script>'
    finding = replace(overflow.findings[0], kernel=markup, message=markup, tensor=markup, advice=markup)
    launch = overflow._run.launches[0]
    excerpts = {place: {place.line: markup} for place in launch.excerpts}
    launch = replace(launch, result=replace(launch.result, findings=(finding,)), excerpts=excerpts)
    report = replace(
        overflow, case=markup, findings=(finding,), notes=(markup,), _run=replace(overflow._run, launches=(launch,))
    )
    for html in (report.to_html(), report._repr_html_()):
        tags, text, parser = [], [], HTMLParser()
        parser.handle_starttag, parser.handle_data = lambda tag, _, tags=tags: tags.append(tag), text.append
        parser.feed(html)
        assert not {"img", "script", "link"} & set(tags)
        assert sum(markup in part for part in text) >= 7


def test_the_witness_can_be_traced(overflow):
    lanes = overflow.trace().lanes
    assert {(lane.state, lane.intended_offset - lane.offset) for lane in lanes} == {("wrapped", 2**32)}


def test_lanes_across_sizes():
    launches = audit.launches(lambda n: cloned(torch.empty(n, device="cuda")), n=range(255, 258))
    traces = [audit.trace(launch, "x", program=[-1]) for launch in launches]
    assert [sum(lane.state == "live" for lane in trace.lanes) for trace in traces] == [127, 128, 1]
    with pytest.raises(audit.UsageError, match="It has: load x on line"):
        audit.trace(launches[0], "y")
    with pytest.raises(audit.UsageError, match="outside the grid"):
        audit.trace(launches[0], "x", program=[2])


def test_a_local_kernel_travels_as_an_argument_and_a_clean_report_gives_the_headroom():
    @triton.heuristics({"EVEN": lambda arguments: arguments["n"] % 128 == 0})
    @triton.autotune([triton.Config({"BLOCK": 128}), triton.Config({"BLOCK": 64})], key=["n"])
    @triton.jit
    def fill(out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 0)

    def case(name, kernel, dtype, n):
        kernel[lambda meta: (n // meta["BLOCK"],)](torch.empty(n, dtype=dtype, device="cuda"), n=n)

    report = audit.check(functools.partial(case, "fill"), kernel=fill, dtype=torch.int8, n=2**30)
    report.assert_clean()
    assert report.first_failing is None
    assert "50.0% of its limit" in str(report)
    assert "2 configurations of fill" in str(report)


def aligned_only(n):
    assert n % 64 == 0, "n must be aligned"
    pool(n)


def test_sizes_that_raise_do_not_hide_a_fault():
    report = audit.check(aligned_only, n=range(64, 10**8))
    assert report.first_failing == {"n": FIRST_BAD_SLOT + 64}
    assert "n must be aligned" in str(report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"slots": range(9, 1)}, "reversed"),
        ({"slots": range(9), "more": range(9)}, "Only one size"),
        ({"slots": 1, "arch": "sm_9"}, "sm_90"),
        ({"slots": 1, "timeout": float("nan")}, "positive"),
        ({"slots": (n for n in ())}, "cannot be sent"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(audit.UsageError, match=message):
        audit.check(pool, **arguments)


def test_an_unguarded_script_runs_once_with_its_own_operator(tmp_path):
    script = tmp_path / "script.py"
    source = """
        import torch, triton, triton.language as tl
        from kernellib import audit

        @triton.jit
        def offsets():
            return tl.arange(0, 8)

        @triton.jit
        def fill(out):
            tl.store(out + offsets(), 0)

        @torch.library.custom_op("script::fill", mutates_args=("out",), device_types="cuda")
        def operator(out: torch.Tensor) -> None:
            fill[(1,)](out)

        print("started")
        report = audit.check(lambda n: torch.ops.script.fill(torch.empty(8 - n, device="cuda")), n=range(3))
        print(report.first_failing, report.faults[0].line)
    """
    script.write_text(textwrap.dedent(source))
    assert subprocess.check_output([sys.executable, script], text=True) == "started\n{'n': 1} 11\n"


def test_python_dash_c_needs_no_torch_in_the_caller():
    code = """
import sys
from kernellib import audit
def case(n):
    import torch
    from tests.audit.kernels import cloned
    cloned(torch.empty(n, device="cuda"), masked=False)
print(audit.check(case, n=5).verdict, {"torch", "triton", "matplotlib"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "fault set()\n"
