"""An operator with only compiled code is passed over, and the launches after it are audited."""

import json

import pytest
import torch

from kernellib import audit
from tests.audit.kernels import cloned, gathered


def never_run(*args):
    raise AssertionError("the compiled implementation ran")


LIBRARY = torch.library.Library("audit_compiled", "FRAGMENT")
# An extension registers its kernels with the dispatcher itself, so `torch.library` does not know of them.
EXTENSION = torch._C._dispatch_library("IMPL", "audit_compiled", "")
for schema in (
    "route(Tensor! ids, Tensor scores) -> ()",
    "route_and_return(Tensor(a!) ids) -> Tensor(a!)",
    "route_unmarked(Tensor ids) -> ()",
    "normalise(Tensor! out, Tensor index) -> ()",
    "choose(Tensor scores) -> (Tensor, Tensor)",
    "compact(Tensor scores) -> Tensor",
):
    LIBRARY.define(schema)
    EXTENSION.impl(schema.partition("(")[0], torch._C.DispatchKey.CUDA, never_run)
LIBRARY.impl("choose", lambda scores: (torch.empty_like(scores), torch.zeros_like(scores, dtype=torch.int32)), "Meta")
OPS = torch.ops.audit_compiled


def zeros():
    return torch.zeros(8, dtype=torch.int32, device="cuda")


def scores():
    return torch.empty(8, device="cuda")


def routed():
    OPS.route(ids := zeros(), scores())
    return ids


def routed_unmarked():
    OPS.route_unmarked(ids := zeros())
    return ids


# By operator, a call that returns the integers which it wrote, and the name of that output.
CALLS = {
    "route": (routed, "ids"),
    "route_and_return": (lambda: OPS.route_and_return(zeros()), "ids"),
    "route_unmarked": (routed_unmarked, "ids"),
    "choose": (lambda: OPS.choose(scores())[1], "result_1"),
}


@pytest.mark.parametrize("name", CALLS)
def test_outputs_are_unknown_unless_they_are_declared(run_case, name):
    def case(slots, **ranges):
        audit.declare_operator(f"audit_compiled::{name}", **ranges)
        gathered(CALLS[name][0](), slots)

    output = CALLS[name][1]
    run = run_case(lambda: case(64), "undecided")
    assert [gap.kernel for gap in run.gaps] == ["gather_rows"]
    (call,) = run.ending.passed_over
    assert (call.operator, call.file, output in call.unknown) == (f"audit_compiled::{name}", __file__, True)

    (call,) = run_case(lambda: case(64, **{output: range(64)})).ending.passed_over
    assert call.declared == (f"{output} in 0..63",)
    run_case(lambda: case(63, **{output: range(64)}), "fault")
    run_case(lambda: case(61, **{output: range(0, 64, 4)}))


@pytest.mark.parametrize(("slots", "outcome"), [(9, "clean"), (8, "fault")])
def test_its_inputs_keep_their_values_and_its_outputs_count_as_written(run_case, slots, outcome):
    def case():
        index, out = torch.randint(9, (8,), device="cuda"), scores()
        out[:2] = 0
        OPS.normalise(out, index)
        cloned(out)
        gathered(index, slots)

    assert [it.result.verdict for it in run_case(case, outcome).launches] == ["clean", outcome]


def test_a_result_of_unknown_shape_needs_a_stand_in(run_case):
    def case(stand_in, slots=8):
        audit.declare_operator(OPS.compact, stand_in)
        gathered(OPS.compact(scores()), slots)

    def any_places(scores):
        return torch.randint(len(scores), (4,), device="cuda")

    assert "declare_operator" in run_case(lambda: case(None), "undecided").gaps[0].reason
    run_case(lambda: case(any_places))
    run_case(lambda: case(any_places, slots=7), "fault")


def lookup(slots, output="ids"):
    audit.declare_operator("audit_compiled::route", **{output: range(100)})
    gathered(routed(), slots)


def test_the_report_lists_what_was_passed_over():
    report = audit.check(lookup, slots=100)
    assert report.verdict == "clean"
    assert "audit_compiled::route is precompiled" in " ".join(str(report).split())
    (call,) = json.loads(report.to_json())["passed_over"]
    assert (call["operator"], call["declared"]) == ("audit_compiled::route", ["ids in 0..99"])


@pytest.mark.parametrize(("output", "message"), [("idz", "no output called idz"), ("scores", "torch.float32")])
def test_a_declaration_must_fit_the_operator(output, message):
    with pytest.raises(audit.UsageError, match=message):
        audit.check(lookup, slots=100, output=output)


@pytest.mark.parametrize(
    ("arguments", "ranges"),
    [(["route"], {}), (["a::b", range(4)], {}), (["a::b"], {"ids": (0, 4)}), (["a::b"], {"ids": range(0)})],
)
def test_a_malformed_declaration_is_refused(arguments, ranges):
    with pytest.raises(audit.UsageError):
        audit.declare_operator(*arguments, **ranges)
