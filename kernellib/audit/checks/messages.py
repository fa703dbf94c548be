"""Executes a launch again with the integers that its warps send to one another, once those are confirmed."""

import contextlib
from dataclasses import replace

from kernellib.audit.analysis.execution.kernel import execute
from kernellib.audit.analysis.execution.messages import elements_of
from kernellib.audit.analysis.messages.comparing import values_agree
from kernellib.audit.analysis.messages.guessing import guess
from kernellib.audit.checks.pipelines import runs
from kernellib.audit.checks.subject import Subject, View
from kernellib.audit.model.ranges.launches import RangedLaunch


def followed(view: View, deadline: float) -> View:
    """The view itself if there are no messages, or if it is not certain which one each load finds.

    The proof is by induction over time: while every load has found what was expected, the threads do what this
    execution says, and so the next load finds what is expected too.
    """
    launch = view.launch
    if all(it.is_store for it in view.execution.transfers) or isinstance(launch, RangedLaunch):
        return view
    if not (expected := guess(launch, view.execution)):
        return view
    options = replace(view.options, messages=expected)
    with contextlib.suppress(TimeoutError):
        second = View(launch, options, execute(launch, options, deadline), deadline)
        is_consistent = values_agree(launch, second.execution, elements_of(expected))
        if is_consistent and _keeps_turns(Subject(second, deadline, quick=False)):
            return second
    return view


def _keeps_turns(subject: Subject) -> bool:
    """In a kernel that races or hangs, the expected messages are the intended ones, and that fault is reported."""
    outcome = runs.outcome_of(subject)
    found, instructions = outcome.found, {instruction for instruction, _ in subject.main.options.messages}
    if not (outcome.gaps or found.out_of_turn or any(pair & instructions for pair in found.races)):
        return True
    if found.surely_hangs and not found.out_of_turn:
        return True
    races = runs.outcome_of(subject, with_uses=True).found.races if found.races else {}
    return any(it.is_certain and {each.opcode for each in pair} != {"st"} for pair, it in races.items())
