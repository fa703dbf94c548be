"""The path from a public function to a kernel: checked and planned once for each layout, and known to torch."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernellib.ops._launch.card import played_card
from kernellib.ops._launch.layouts import Guard, guard_layouts
from kernellib.ops._modes import Backend, checks_contents, chosen_backend

Tensors = TypeVar("Tensors", bound=tuple[Any, ...])
Options = TypeVar("Options", bound=tuple[Any, ...])
# Takes the call's tensors, in order. It must keep none of those that it was planned with.
Plan = Callable[..., object]

VECTOR_BYTES = 16
# A server has a key for each batch size. A plan that was dropped is made again, without compiling.
MAX_KEYS = 4096
MAX_PLANS_PER_KEY = 16
SCHEMA_TYPES = {Tensor: "Tensor{}", Tensor | None: "Tensor{}?", float: "float", bool: "bool", int: "int", str: "str"}


class Operation(Generic[Tensors, Options]):
    """An in-place operation on a named tuple of tensors, steered by a named tuple of plain options.

    `plan` checks the arguments and picks a kernel. It may look at shapes, strides, dtypes, devices and 16-byte
    alignment, and nothing else, because its result serves every later call that agrees in those. Values that change
    from call to call, such as a seed, are `numbers`: the plan gets them after the tensors, and is not made anew.
    """

    def __init__(
        self,
        name: str,
        tensors: type[Tensors],
        options: type[Options],
        writes: Sequence[str],
        plan: Callable[[Tensors, Options], Plan],
        check_contents: Callable[[Tensors, Options], None],
        numbers: type[tuple[Any, ...]] = tuple,
    ) -> None:
        self._tensors, self._options = tensors, options
        self._make_plan, self._check_contents = plan, check_contents
        self._plans: dict[tuple[object, ...], list[tuple[Guard, Plan]]] = {}
        tensor_fields = get_type_hints(tensors)
        fields = [
            f"{SCHEMA_TYPES[kind].format(f'(a{position}!)' if field in writes else '')} {field}"
            for position, (field, kind) in enumerate((tensor_fields | get_type_hints(options)).items())
        ]
        options_at, numbers_at = len(tensor_fields), len(fields)
        schema = ", ".join(fields + [f"Scalar {field}" for field in get_type_hints(numbers)])

        def run_traced(*arguments: Any) -> None:
            self.find_plan(arguments[:options_at], arguments[options_at:numbers_at])(
                *arguments[:options_at], *arguments[numbers_at:]
            )

        torch.library.custom_op(f"kernellib::{name}", run_traced, mutates_args=writes, schema=f"({schema}) -> ()")
        self._traced = getattr(torch.ops.kernellib, name).default

    def __call__(self, tensors: tuple[Any, ...], options: tuple[Any, ...], numbers: tuple[float, ...] = ()) -> None:
        # torch's dispatcher costs more than all the rest of an eager call, so only traced code goes through it.
        if is_compiling():
            self._traced(*tensors, *options, *numbers)
        else:
            self.find_plan(tensors, options)(*tensors, *numbers)

    def find_plan(self, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Plan:
        """Check the call, which for a layout that has been seen is a comparison with that one."""
        present, places = [], []
        try:
            for position, tensor in enumerate(tensors):
                if tensor is not None:
                    present.append(tensor)
                    places.append(position * VECTOR_BYTES + tensor.data_ptr() % VECTOR_BYTES)
            key = (chosen_backend.get(), played_card.get(), options, tensors[0].shape, *places)
        except AttributeError:
            # Something is not a tensor, and the family's checks know its name.
            self._make_plan(self._tensors(*tensors), self._options(*options))
            raise
        for layouts, plan in self._plans.get(key, ()):  # noqa: B007 (the plan is used below)
            if layouts.check(*present):
                break
        else:
            if len(set(map(id, present))) < len(present):
                # The guard refuses an object that comes twice.
                return self.find_plan(tuple(None if each is None else each.detach() for each in tensors), options)
            plan = self._make_plan(self._tensors(*tensors), self._options(*options))
            self._remember(key, present, plan)
        if checks_contents.get():
            self._check_contents(self._tensors(*tensors), self._options(*options))
        return plan

    def _remember(self, key: tuple[object, ...], present: list[Tensor], plan: Plan) -> None:
        if len(self._plans) >= MAX_KEYS:
            self._plans.clear()
        self._plans[key] = [(guard_layouts(present), plan), *self._plans.get(key, ())][:MAX_PLANS_PER_KEY]


def choose_backend(device: torch.device, fastest: Backend) -> Backend:
    """The back end that the caller chose, or else `fastest` on a GPU, Triton in the stepper, and the reference."""
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f"the tensors are on {device}; expected a CUDA device or the CPU")
    if played_card.get():
        if chosen_backend.get() == "cute":
            raise ValueError("the 'cute' back end cannot be stepped or interpreted; use 'triton', which is the default")
        return chosen_backend.get() or "triton"
    name = chosen_backend.get() or (fastest if device.type == "cuda" else "reference")
    if name == "cute" and device.type == "cpu":
        raise ValueError("the 'cute' back end got CPU tensors; it needs CUDA ones. 'triton' and 'reference' take both")
    return name


def rows_aligned(tensor: Tensor) -> bool:
    row_starts = [tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:-1])]
    return tensor.stride(-1) == 1 and all(start % VECTOR_BYTES == 0 for start in row_starts)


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
