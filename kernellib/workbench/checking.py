"""One call that checks a kernel's values, its addresses and, with a GPU, its time."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch

from kernellib import audit as auditor
from kernellib.audit import CaseError, Report, UsageError
from kernellib.audit.model.devices import DEVICES
from kernellib.stepping import SteppingError
from kernellib.workbench._cases import Case, check_sizes, versions_of
from kernellib.workbench._patching import patched
from kernellib.workbench._problems import BrieflyFailing, Problem, name_of, problem_in, reported_problem
from kernellib.workbench._timing import time_versions
from kernellib.workbench._values import CaseRaisedError, Comparison
from kernellib.workbench.edits import Edits
from kernellib.workbench.results import Check, Values

OtherSizes = Mapping[str, Any] | bool | None
_AUDIT_OPTIONS = ("arch", "all_configs", "timeout", "skip")
_AFTER_AN_ERROR = "The case did not run to its end."


def check(
    case: Case,
    /,
    reference: Case | Literal["unedited"] | None = None,
    *,
    edits: Edits | None = None,
    audit: OtherSizes = None,
    timed: OtherSizes = None,
    rtol: float | None = None,
    atol: float | None = None,
    ignore: Collection[str] = (),
    **sizes: Any,
) -> Check:
    """Check the kernels that `case(**sizes)` launches: their values, their addresses and, with a GPU, their time.

    Args:
        case: A function that makes its tensors, launches its kernels as it would on a GPU, and returns its outputs.
        reference: A function that returns the same outputs. Its parameters name sizes, or variables of the case, which
            it gets as they were before the first launch. By default, a case that calls `kernellib.ops` is compared with
            itself on the reference back end. "unedited" compares it with itself without the edits.
        edits: From `edit` or `edit_cell`.
        audit: Sizes that replace `sizes` for the auditor, of which one may be a range, and any of its options. With
            False, nothing is audited, and so nothing runs on a GPU.
        timed: Sizes that replace `sizes` for the timing, or False for none.
        rtol: An element may be off by `atol + rtol * abs(expected)`. The default depends on the dtype.
        atol: The default is `rtol` times the median size of the elements in its row.
        ignore: The names of outputs not to compare.
    """
    versions = versions_of(case, edits, sizes, default="triton")
    if not (reference is None or callable(reference) or (reference == "unedited" and versions.edits)):
        raise UsageError(f'reference is {reference!r}. It must be a function, or with edits, "unedited".')
    audited, timed_sizes = _other_sizes("audit", audit, sizes), _other_sizes("timed", timed, sizes)
    for name, size in (sizes | (timed_sizes or {})).items():
        if isinstance(size, range):
            raise UsageError(
                f'Only the auditor takes a range. Give {name} one value, and add audit={{"{name}": {size}}}.'
            )
    for each in filter(None, (audited, timed_sizes)):
        check_sizes(case, {name: size for name, size in each.items() if name not in _AUDIT_OPTIONS})
    comparison = Comparison(versions, reference, sizes, rtol, atol, [ignore] if isinstance(ignore, str) else ignore)

    # What was assigned to a module directly reaches the auditor, so no cache may hide it from the other parts.
    with patched(()):
        result = _without_a_gpu(name_of(case), comparison, audited)
        if not torch.cuda.is_available():
            return replace(result, why_no_time="There is no GPU.")
        return _on_gpu(result, comparison, audited, timed_sizes)


def _without_a_gpu(name: str, comparison: Comparison, audited: dict[str, Any] | None) -> Check:
    versions = comparison.versions
    values, error = _interpret(comparison)
    result = Check(name, values, None, None, error, "The audit was turned off, so nothing was compiled.")
    if audited is not None:
        report, refusal = _audit(versions.edited, audited)
        if report is not None and error is not None:
            # The compiler takes the kernel and the case ran, so the fault is the interpreter's or depends on the size.
            in_kernel = values.message != _AFTER_AN_ERROR
            result = replace(result, error=None if in_kernel else error)
        result = replace(result, addresses=report, error=refusal or result.error, why_no_addresses=_AFTER_AN_ERROR)
    if result.error is not None and values.verdict == "not checked":
        result = replace(result, values=Values("not checked", _AFTER_AN_ERROR))
    return replace(result, changed=versions.edits.changed if versions.edits else None)


def _other_sizes(name: str, given: OtherSizes, sizes: dict[str, Any]) -> dict[str, Any] | None:
    if given is not None and not isinstance(given, Mapping | bool):
        raise UsageError(f'{name} is {given!r}. It must be False, or sizes such as {{"n": 4096}}.')
    return None if given is False else sizes | dict(given if isinstance(given, Mapping) else {})


def _interpret(comparison: Comparison) -> tuple[Values, Problem | None]:
    try:
        return comparison.run(), None
    except CaseRaisedError as raised:
        error = raised.__cause__
        assert error is not None
    if not isinstance(error, SteppingError) and "cannot be stepped" not in str(error):
        return Values("not checked", _AFTER_AN_ERROR), problem_in(error)
    is_a_limit = error.__cause__ is None or isinstance(error.__cause__, NotImplementedError)
    return Values("not checked", f"The interpreter cannot run it. {error}"), None if is_a_limit else problem_in(error)


def _audit(case: Case, sizes: dict[str, Any]) -> tuple[Report | None, Problem | None]:
    if torch.cuda.is_available() and (arch := "sm_{}{}".format(*torch.cuda.get_device_capability())) in DEVICES:
        sizes = {"arch": arch} | sizes
    try:
        return auditor.check(BrieflyFailing(case), **sizes), None
    except CaseError as error:
        return None, reported_problem(str(error))


def _on_gpu(
    result: Check, comparison: Comparison, audited: dict[str, Any] | None, timed: dict[str, Any] | None
) -> Check:
    """A kernel runs only at sizes at which it has been audited, since a stray store could damage any other tensor."""
    versions = comparison.versions
    if result.failed or audited is None:
        reason = "failed its check" if result.failed else "was not audited"
        return replace(result, why_no_time=f"A kernel that {reason} is not run on the GPU.")
    wanted = [comparison.sizes, *([timed] if timed not in (None, comparison.sizes) else [])]
    runs = [(versions.edited, sizes) for sizes in wanted if sizes != audited]
    if versions.edits and versions.is_changed and not versions.edits.module.startswith("kernellib.ops."):
        # The edit may be the fix.
        runs += [(versions.unedited, sizes) for sizes in wanted]
    for case, sizes in runs:
        report, error = _audit(case, sizes or {})
        if report is not None and report.verdict != "fault":
            continue
        if case is versions.edited:
            why = "A kernel that failed its check is not run on the GPU."
            return replace(result, addresses=report or result.addresses, error=error, why_no_time=why)
        if comparison.reference == "unedited":
            return replace(result, why_no_time="The unedited kernel fails its audit, and is not run on the GPU.")
        versions = replace(versions, is_changed=False)
        break
    try:
        values = replace(comparison, on_gpu=True).run()
    except CaseRaisedError as raised:
        return replace(result, error=problem_in(raised), why_no_time=_AFTER_AN_ERROR)
    if values.verdict == "passed" and result.values.verdict == "passed":
        values = replace(
            result.values, message=result.values.message.replace("interpreter", "interpreter and on the GPU")
        )
    elif values.verdict != "failed" and not result.values.message.startswith("The interpreter cannot"):
        values = result.values
    result = replace(result, values=values)
    if timed is None or result.failed:
        return replace(result, why_no_time="The values are wrong." if result.failed else "The timing was turned off.")
    return replace(
        result, time=time_versions(versions, timed), why_no_time="The case makes no call that can be replayed."
    )
