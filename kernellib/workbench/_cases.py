"""A case with its edits and without them, on the back end that the edits are for."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernellib.audit import UsageError
from kernellib.ops._modes import Backend, backend, chosen_backend
from kernellib.workbench._problems import name_of
from kernellib.workbench.edits import EditedCase, Edits

Case = Callable[..., Any]


@dataclass(frozen=True)
class OnBackend:
    """The case, on this back end unless it picks one itself."""

    __wrapped__: Case
    backend: Backend

    def __call__(self, **sizes: Any) -> Any:
        with backend(self.backend):
            return self.__wrapped__(**sizes)

    @property
    def __name__(self) -> str:
        return name_of(self.__wrapped__)


@dataclass(frozen=True)
class Versions:
    edited: Case
    unedited: Case
    edits: Edits | None
    # Whether there are two versions to compare.
    is_changed: bool

    @property
    def edited_names(self) -> set[str]:
        return {name for each in self.edits.definitions for name in each.names} if self.edits else set()


def versions_of(case: Case, edits: Edits | None, sizes: dict[str, Any], default: Backend | None = None) -> Versions:
    if edits is None and isinstance(case, EditedCase):
        edits, case = case.edits, case.case
    if edits is not None and not isinstance(edits, Edits):
        raise UsageError(f"edits is {edits!r}. It must come from workbench.edit or workbench.edit_cell.")
    check_sizes(case, sizes)
    # The auditor's process knows nothing of a `with kernellib.backend(...)` around the call.
    chosen = chosen_backend.get() or (edits.backend if edits else default)
    unedited = OnBackend(case, chosen) if chosen else case
    return Versions(edits.on(unedited) if edits else unedited, unedited, edits, bool(edits and edits.changed))


def check_sizes(case: Case, sizes: dict[str, Any]) -> None:
    if hasattr(case, "arg_names") or not callable(case):
        raise UsageError(f"{case!r} is not a case. A case is a function that makes its tensors and launches a kernel.")
    signature = inspect.signature(case)
    try:
        signature.bind(**sizes)
    except TypeError as error:
        raise UsageError(f"{name_of(case)} takes {', '.join(signature.parameters) or 'no sizes'}: {error}.") from None
