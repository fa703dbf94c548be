"""Turns the arguments of a Triton launch into the bytes of its PTX parameters, as Triton's C launcher does."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton.backends.nvidia import driver as nvidia

from kernellib.audit.capture import recording, unknown
from kernellib.audit.capture.compilers.triton_sizes import Example
from kernellib.audit.capture.tensors import contents, memory
from kernellib.audit.model.ranges.launches import VaryingParameter
from kernellib.audit.model.records import TensorMap

_FLOATS = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "f32": torch.float32,
    "fp64": torch.float64,
}
_PARAMETER = re.compile(r"\.param\s[^,]*?\.[a-z](\d+)\b[^,\[]*(?:\[(\d+)\])?")
# Passes through Triton in place of an unknown float, and is recognised by its identity.
_UNKNOWN_FLOAT = float("nan")


def lowered(value: Any) -> Any:
    """An argument as Triton may see it."""
    if not isinstance(value, unknown.Unknown):
        return value
    return _UNKNOWN_FLOAT if isinstance(value, float) else bool(value) if value.kind is bool else unknown.refuse()


def run_with_unknown_floats(run: Callable[..., Any], kernel: Any, *args: Any, grid: Any, **kwargs: Any) -> Any:
    """Triton does not specialise a kernel on a float's value, so the analysis can take it as unknown."""

    def find_grid(named: dict[str, Any]) -> Any:
        return grid({name: unknown.scalar(float) if it is _UNKNOWN_FLOAT else it for name, it in named.items()})

    kwargs = {name: lowered(value) for name, value in kwargs.items()}
    return run(kernel, *map(lowered, args), grid=find_grid if callable(grid) else grid, **kwargs)


def _to_bytes(number: int | None, width: int, signed: bool) -> bytes:
    """An annotation such as `tl.int32` may be too narrow. The number then stays whole, and counts as a narrowing."""
    if number is None:
        return b""
    if isinstance(number, Example):
        return VaryingParameter.of(number.number)
    try:
        return number.to_bytes(width, "little", signed=signed)
    except OverflowError:
        return number.to_bytes(width + number.bit_length() // 8 + 1, "little", signed=True)


class Arguments:
    def __init__(self, source: Any, metadata: Any, values: Sequence[Any], n_blocks: int) -> None:
        self.names: list[str] = []
        self.tensors: list[memory.Named] = []
        self.tensor_maps: list[TensorMap] = []
        self.variant = ""
        self.constants: tuple[int, ...] = ()
        self._bits: list[int | None] = []
        self._signed: list[bool] = []
        self._descriptors = iter(getattr(metadata, "tensordesc_meta", None) or ())
        if len(values) != len(source.signature):
            raise TypeError(f"{metadata.name} takes {len(source.signature)} arguments, but got {len(values)}")
        for (name, kind), value in zip(source.signature.items(), values, strict=True):
            self._add(str(name), kind, value)
        for name in ("global_scratch", "profile_scratch"):
            nbytes = getattr(metadata, f"{name}_size") * max(n_blocks, 0)
            self._add(name, "*i8", torch.empty(nbytes, dtype=torch.int8, device="meta") if nbytes else None)

    def pack(self, ptx: str) -> tuple[bytes, ...]:
        header = ptx.partition(".entry")[2].partition("(")[2].partition(")")[0]
        widths = [max(int(bits) // 8, 1) * int(count or 1) for bits, count in _PARAMETER.findall(header)]
        if len(widths) != len(self._bits):
            recording.current().stop("This release of Triton passes arguments in a way that the auditor does not know.")
        return tuple(map(_to_bytes, self._bits, widths, self._signed))

    def _add(self, name: str, kind: Any, value: Any) -> None:
        if isinstance(kind, tuple):
            for place, (part_kind, part) in enumerate(zip(kind, value, strict=True)):
                self._add(f"{name}[{place}]", part_kind, part)
            return
        if value is _UNKNOWN_FLOAT and kind not in _FLOATS:
            unknown.refuse()
        self.variant += f" {value!r}" if kind == "constexpr" else f" {kind}"
        if kind == "constexpr":
            number = getattr(value, "value", value)
            self.constants += (number,) if type(number) is int else ()
            return
        if kind.startswith("tensordesc"):
            self._add_descriptor(name, value)
            return
        self.names.append(name)
        self._signed.append(kind.startswith("i"))
        if kind.startswith("*") and not isinstance(value, int):
            self._bits.append(self._pointer(name, value))
        elif value is _UNKNOWN_FLOAT:
            self._bits.append(None)
        elif kind in _FLOATS:
            stored = torch.tensor([value], dtype=_FLOATS[kind]).view(torch.uint8)
            self._bits.append(int.from_bytes(bytes(stored.tolist()), "little"))
        else:
            self._bits.append(value if isinstance(value, Example) else int(value))

    def _pointer(self, name: str, value: Any) -> int:
        if value is None:
            return 0
        # `triton.reinterpret` wraps a tensor.
        tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
        if not isinstance(tensor, torch.Tensor):
            recording.current().stop(f"The argument {name} is no torch tensor, so its extent is unknown.")
        if not contents.on_device(tensor) and tensor.numel():
            raise ValueError(f"Pointer argument {name} cannot be accessed from Triton: it is a CPU tensor")
        self.tensors.append((name, tensor))
        return memory.address_of(tensor)

    def _add_descriptor(self, name: str, descriptor: Any) -> None:
        rank = len(descriptor.shape)
        if (layout := next(self._descriptors, None)) is None:
            # Without TMA, Triton passes a pointer and plain numbers. Which numbers depends on the release.
            n_extra = nvidia.make_tensordesc_arg.__code__.co_argcount - 1
            base, *numbers = nvidia.make_tensordesc_arg(descriptor, *[None] * n_extra)
        else:
            base, numbers = descriptor.base, [*descriptor.shape, *descriptor.strides]
            if not (layout["fp4_padded"] or layout.get("is_im2col")):
                itemsize = layout["elem_size"]
                strides = [stride * itemsize for stride in descriptor.strides[:-1]]
                axes = (tuple(map(int, reversed(it))) for it in (descriptor.shape, strides, layout["block_size"]))
                self.tensor_maps.append(TensorMap(len(self.names), itemsize, *axes))
        self._add(name, "*", base)
        for place, number in enumerate(numbers):
            self._add(f"{name}.{'shape' if place < rank else 'layout'}[{place}]", "i64", number)
