"""Which back end runs, and whether calls may read device memory to check it. Both are per thread and per task."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Literal, TypeVar, get_args

Backend = Literal["cute", "triton", "reference"]
Value = TypeVar("Value")

chosen_backend: ContextVar[Backend | None] = ContextVar("kernellib_backend", default=None)
checks_contents: ContextVar[bool] = ContextVar("kernellib_checked", default=False)


def backend(name: Backend) -> AbstractContextManager[None]:
    """Run the calls in a `with` block on one back end. On CPU tensors, "triton" interprets the real kernel."""
    if name not in get_args(Backend):
        raise ValueError(f"backend is {name!r}; expected 'cute', 'triton' or 'reference'")
    return _holding(chosen_backend, name)


def checked() -> AbstractContextManager[None]:
    """Also check the contents of index tensors for the calls in a `with` block. This waits for the device."""
    return _holding(checks_contents, True)


@contextmanager
def _holding(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
