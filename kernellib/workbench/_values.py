"""Checks a case's values against its reference, in the interpreter or on a GPU."""

import ast
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from kernellib.audit import UsageError
from kernellib.stepping.observing import Observed, observed
from kernellib.workbench import _comparing
from kernellib.workbench._cases import Case, Versions
from kernellib.workbench._comparing import Output
from kernellib.workbench._definitions import Definition, EditError
from kernellib.workbench._problems import place_of
from kernellib.workbench._running import FIRST_MARK, SECOND_MARK, Calls, noting_calls, on_the_reference, repeatable
from kernellib.workbench.results import Values, at


class CaseRaisedError(Exception):
    """The case under test raised the error that caused this one. An error of the reference's is not wrapped."""


@dataclass(frozen=True)
class _Outcome:
    outputs: dict[str, Output]
    calls: Calls
    seen: Observed | None


@dataclass(frozen=True)
class Comparison:
    versions: Versions
    reference: Case | str | None
    sizes: dict[str, Any]
    rtol: float | None
    atol: float | None
    ignore: Collection[str]
    on_gpu: bool = False

    def run(self) -> Values:
        values, is_ambiguous = self._with_mark(FIRST_MARK)
        if values.verdict == "passed" and is_ambiguous:
            again = self._with_mark(SECOND_MARK)[0]
            return again if again.verdict == "failed" else values
        return values

    def _with_mark(self, mark: int) -> tuple[Values, bool]:
        try:
            tested = self._outcome(self.versions.edited, mark)
        except (EditError, UsageError):
            raise
        except Exception as error:
            raise CaseRaisedError from error
        strays = tuple(tested.seen.faults) if tested.seen else ()
        if reason := self._why_no_reference(tested):
            return Values("failed" if strays else "not checked", reason, strays=strays), False
        pairs = self._chosen(_comparing.pair(tested.outputs, self._expected(tested, mark)))
        for output, expected in pairs:
            if output.value.shape != expected.shape:
                shapes = (
                    f"{output.name} has the shape {list(output.value.shape)}, and should have {list(expected.shape)}."
                )
                return Values("failed", shapes, strays=strays), False
        wrong = tuple(
            _comparing.with_its_store(found, output.original, tested.seen) if tested.seen else found
            for output, expected in pairs
            if (found := _comparing.first_wrong(output, expected, self.rtol, self.atol))
        )
        idle, all_idle = self._idle_changes(tested.seen) if tested.seen else ([], False)
        notes = (*idle, *self._left_out(pairs, tested))
        values = Values("failed" if wrong or strays else "passed", self._describe(pairs), wrong, strays, notes)
        if values.verdict == "passed" and (reason := self._why_empty(pairs, all_idle)):
            values = replace(values, verdict="not checked", message=reason)
        return values, any(_comparing.may_hide_unwritten(expected) for _, expected in pairs)

    @property
    def _wanted(self) -> list[str]:
        """The case's variables that the reference asks for."""
        if not callable(self.reference):
            return []
        parameters = inspect.signature(self.reference).parameters.values()
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        return [each.name for each in named if each.name not in self.sizes]

    def _outcome(self, case: Callable[..., Any], mark: int, variables: dict[str, Any] | None = None) -> _Outcome:
        place: Any = nullcontext() if self.on_gpu else observed()
        with place as seen, repeatable(mark, self.on_gpu), noting_calls(case, self._wanted) as calls:
            result = case(**self.sizes)
            if variables is not None:
                calls.variables = variables
            return _Outcome(_comparing.outputs_of(result, calls, callable(self.reference)), calls, seen)

    def _why_no_reference(self, tested: _Outcome) -> str:
        if tested.seen is not None and not tested.seen.launches:
            return "The case launched no Triton kernel."
        if self.reference is None and (tested.calls.launches_own_kernels or not tested.calls.replays):
            return "The case launches a kernel of its own, so it needs a reference, such as reference=lambda x: 2 * x."
        if self._wanted and not tested.calls.replays:
            return "No launch was seen before which to copy the case's variables. Let the reference take only sizes."
        return ""

    def _expected(self, tested: _Outcome, mark: int) -> dict[str, Output]:
        reference, copies = self.reference, tested.calls.copies
        if not callable(reference):
            with on_the_reference() if reference is None else nullcontext():
                return self._outcome(self.versions.unedited, mark).outputs
        parameters = inspect.signature(reference).parameters
        if missing := [
            it for it in self._wanted if it not in copies and parameters[it].default is inspect.Parameter.empty
        ]:
            raise UsageError(
                f"The reference takes {missing[0]}, but the case has no such size or variable at its first launch. "
                f"It has: {', '.join(tested.calls.variable_names) or 'none'}."
            )
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        arguments = {name: size for name, size in self.sizes.items() if takes_any or name in parameters} | copies
        return self._outcome(lambda **_: reference(**arguments), mark, copies).outputs

    def _chosen(self, pairs: list[tuple[Output, Tensor]]) -> list[tuple[Output, Tensor]]:
        names = [output.name for output, _ in pairs]
        if unknown := [name for name in self.ignore if name not in names]:
            raise UsageError(f"There is no output {unknown[0]!r} to ignore. The outputs are: {', '.join(names)}.")
        return [
            each for each in pairs if each[0].name not in self.ignore and (each[0].value.numel() or each[1].numel())
        ]

    def _describe(self, pairs: list[tuple[Output, Tensor]]) -> str:
        def terms(output: Output, expected: Tensor) -> str:
            rtol = _comparing.tolerance_of(output.value, expected) if self.rtol is None else self.rtol
            exact = not output.value.is_floating_point() or not (rtol or self.atol)
            return "exactly" if exact else f"within {rtol:.2g}" + (f" and atol={self.atol:g}" if self.atol else "")

        against = {None: "the reference back end", "unedited": "the unedited kernel"}.get(
            None if self.reference is None else str(self.reference), "the reference"
        )
        listed = ", ".join(f"{each.name} {list(each.value.shape)} {terms(each, other)}" for each, other in pairs)
        where = "on the GPU" if self.on_gpu else "in the interpreter"
        return f"Compared with {against}{at(self.sizes)}, {where}: {listed}."

    def _why_empty(self, pairs: list[tuple[Output, Tensor]], all_idle: bool) -> str:
        if not pairs:
            return "There is no element to compare. The case and its reference must return their outputs."
        for output, expected in pairs:
            if expected.is_floating_point() and expected.float().isnan().all():
                return f"{output.name} is NaN throughout in the reference too. Does an input come from torch.empty?"
        return "The edited lines never ran. Choose sizes and options with which they do." if all_idle else ""

    def _left_out(self, pairs: list[tuple[Output, Tensor]], tested: _Outcome) -> list[str]:
        if tested.seen is None:
            return []
        compared = {output.original.untyped_storage().data_ptr() for output, _ in pairs}
        stored = dict.fromkeys(each.storage for each in tested.seen.stores)
        names = [name for address, (name, _) in tested.seen.storages.items() if address in stored.keys() - compared]
        return [f"Also written, and not compared directly: {', '.join(dict.fromkeys(names))}."] if names else []

    def _idle_changes(self, seen: Observed) -> tuple[list[str], bool]:
        """A note for each changed statement that never ran, and whether that is all the changes to some function."""
        edits, notes, all_idle = self.versions.edits, [], False
        for definition in edits._changes().values() if edits else ():
            if edits and definition.is_triton:
                original = edits._original(definition)
                before = {text for _, text in _statements(original)} if original else set()
                statements = list(_statements(definition))
                changed = [line for line, text in statements if text not in before]
                idle = [line for line in changed if (definition.file, line) not in seen.lines]
                ran = any((definition.file, line) in seen.lines for line, _ in statements)
                all_idle |= not ran or (bool(idle) and idle == changed)
                notes += [f"The edit at {place_of(definition.file, line)} never ran." for line in idle[:1]]
        return notes, all_idle


def _statements(definition: Definition) -> Iterator[tuple[int, str]]:
    """The line and the header of each statement that the interpreter runs."""
    for node in ast.walk(definition.node):
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if isinstance(node, ast.stmt) and not is_text and not isinstance(node, ast.FunctionDef | ast.Assert):
            yield definition.line + node.lineno - 1, ast.unparse(node).partition("\n")[0]
