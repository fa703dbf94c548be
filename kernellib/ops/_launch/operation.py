"""The path from a public function to a kernel: checked and planned once for each layout, and known to torch."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernellib.ops._modes import Backend, checks_contents, chosen_backend

Tensors = TypeVar("Tensors", bound=tuple[Any, ...])
Options = TypeVar("Options", bound=tuple[Any, ...])
# Takes the call's tensors, in order. It must keep none of those that it was planned with.
Plan = Callable[..., object]

VECTOR_BYTES = 16
# A plan is a few hundred bytes. A server sees one for each batch size; past this many, they are made afresh.
MAX_PLANS = 8192
SCHEMA_TYPES = {Tensor: "Tensor{}", Tensor | None: "Tensor{}?", float: "float", bool: "bool", int: "int", str: "str"}


class Operation(Generic[Tensors, Options]):
    """An in-place operation on a named tuple of tensors, steered by a named tuple of plain options.

    `plan` checks the arguments and picks a kernel. It may look at shapes, strides, dtypes, devices and 16-byte
    alignment, and nothing else, because its result serves every later call that agrees in those.
    """

    def __init__(
        self,
        name: str,
        tensors: type[Tensors],
        options: type[Options],
        writes: Sequence[str],
        plan: Callable[[Tensors, Options], Plan],
        check_contents: Callable[[Tensors, Options], None],
    ) -> None:
        self._tensors, self._options = tensors, options
        self._make_plan, self._check_contents = plan, check_contents
        self._plans: dict[tuple[object, ...], Plan] = {}
        tensor_fields = get_type_hints(tensors)
        schema = ", ".join(
            f"{SCHEMA_TYPES[kind].format(f'(a{position}!)' if field in writes else '')} {field}"
            for position, (field, kind) in enumerate((tensor_fields | get_type_hints(options)).items())
        )

        def run_traced(*arguments: Any) -> None:
            self._run(arguments[: len(tensor_fields)], arguments[len(tensor_fields) :])

        torch.library.custom_op(f"kernellib::{name}", run_traced, mutates_args=writes, schema=f"({schema}) -> ()")
        self._traced = getattr(torch.ops.kernellib, name).default

    def __call__(self, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> None:
        # torch's dispatcher costs more than all the rest of an eager call, so only traced code goes through it.
        if is_compiling():
            self._traced(*tensors, *options)
        else:
            self._run(tensors, options)

    def _run(self, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> None:
        try:
            layouts = [
                None if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % VECTOR_BYTES)
                for t in tensors
            ]
        except AttributeError:
            # Something is not a tensor, and the family's checks know its name.
            self._make_plan(self._tensors(*tensors), self._options(*options))
            raise
        key = (chosen_backend.get(), options, *layouts)
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._make_plan(self._tensors(*tensors), self._options(*options))
        if checks_contents.get():
            self._check_contents(self._tensors(*tensors), self._options(*options))
        plan(*tensors)


def choose_backend(device: torch.device, fastest: Backend) -> Backend:
    """The back end that the caller chose, or else `fastest` on a GPU and the reference on a CPU."""
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"the tensors are on {device}; expected a CUDA device or the CPU")
    name = chosen_backend.get() or (fastest if device.type == "cuda" else "reference")
    if name == "cute" and device.type == "cpu":
        raise ValueError("the 'cute' back end got CPU tensors; it needs CUDA ones. 'triton' and 'reference' take both")
    return name


def on_device(device: torch.device, launch: Plan) -> Plan:
    """Launch on the tensors' device, whichever is current."""
    if torch.cuda.device_count() == 1:
        return launch

    def launch_there(*arguments: object) -> None:
        if torch.cuda.current_device() == device.index:
            launch(*arguments)
        else:
            with torch.cuda.device(device):
                launch(*arguments)

    return launch_there


def do_nothing(*tensors: object) -> None:
    """The plan for an empty batch."""
