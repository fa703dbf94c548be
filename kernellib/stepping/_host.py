"""Lets code that was written for a GPU run on the CPU: "cuda" means the CPU, and the card is an H200."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves, tree_map_only

from kernellib.stepping._allocation import MAX_FILLED_BYTES, Allocations
from kernellib.stepping._card import CUTE_MESSAGE, DEVICE, is_the_case, playing_the_card
from kernellib.stepping.errors import SteppingError

_DISGUISES = {"is_cuda": True, "is_cpu": False, "device": DEVICE}


class Host(TorchFunctionMode):
    """With `undoes`, what kernels write to tensors from before the case is taken back at the end."""

    def __init__(self, undoes: bool) -> None:
        super().__init__()
        self._undoes = undoes
        # The storages that the case makes on the card are given this, under the name `played_by`.
        self._mark = object()
        self._journal: list[tuple[np.ndarray, np.ndarray, np.ndarray, torch.UntypedStorage]] = []
        # The copy in the CPU's memory of each real CUDA storage that the case has used, by its address.
        self._mirrors: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        # Tensors whose address the case has asked for. It may pass them to a kernel in a table of pointers.
        self.addressed: dict[int, torch.Tensor] = {}

    @contextmanager
    def playing(self) -> Iterator[None]:
        default_device = _device.CURRENT_DEVICE
        try:
            with playing_the_card(), Allocations(), self:
                yield
        finally:
            if default_device != _device.CURRENT_DEVICE:
                torch.set_default_device(default_device)
            for memory, places, before, _ in reversed(self._journal):
                memory[places] = before
            for real, mirror in () if self._undoes else self._mirrors.values():
                real.copy_(mirror)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """The interpreter's own use of torch needs no disguise."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield

    def on_cpu(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that really is on a GPU is replaced by a copy, in which its views still share their memory."""
        if not _is_on_a_real_gpu(tensor):
            return tensor
        with self.set_aside():
            real = tensor.untyped_storage()
            if real.nbytes() > 4 * MAX_FILLED_BYTES:
                raise SteppingError(
                    f"The case uses {real.nbytes() / 1e9:,.1f} GB that are already on the GPU, and would have to be "
                    "copied. Make that tensor inside the case with torch.empty, which costs only what is written."
                )
            if real.data_ptr() not in self._mirrors:
                self._mirrors[real.data_ptr()] = (real, real.cpu())
            mirror = self._mirrors[real.data_ptr()][1]
            vars(mirror)["played_by"] = self._mark
            view = torch.empty(0, dtype=tensor.dtype, device="cpu")
            return view.set_(mirror, tensor.storage_offset(), tensor.shape, tensor.stride())

    def before_write(self, storage: torch.UntypedStorage, addresses: np.ndarray, lane_bytes: int) -> None:
        if self._undoes and addresses.size and vars(storage).get("played_by") is not self._mark:
            memory = np.asarray((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()))
            elements = np.lib.stride_tricks.sliding_window_view(memory, lane_bytes, writeable=True)
            places = addresses - storage.data_ptr()
            self._journal.append((elements, places, elements[places], storage))

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        inputs = _tensors((args, kwargs))
        if any(map(_is_on_a_real_gpu, inputs)):
            args, kwargs = tree_map_only(torch.Tensor, self.on_cpu, (args, kwargs))
            inputs = _tensors((args, kwargs))
        on_card = any(map(_is_on_card, inputs))
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            return _DISGUISES[attribute] if on_card and attribute in _DISGUISES and is_the_case() else func(*args)
        if name == "data_ptr" and is_the_case():
            self.addressed[func(*args)] = args[0]
        if name == "__dlpack__" and any("cutlass" in frame.f_code.co_filename for frame, _ in walk_stack(None)):
            raise SteppingError(CUTE_MESSAGE)
        if name == "pin_memory":
            return args[0]
        if name in ("cuda", "cpu", "to"):
            return self._moved(func, args, kwargs)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        default = _device.CURRENT_DEVICE if func in _device._device_constructors() else None
        if func is not torch.device and _names_a_gpu(default if kwargs.get("device") is None else kwargs["device"]):
            kwargs["device"], on_card = "cpu", True
        return self._placed(func(*args, **kwargs), inputs, on_card)

    def _moved(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        """As between real devices, a move makes a copy, and a tensor that is already there is returned as it is."""
        tensor, rest = args[0], list(args[1:])
        to_card = was_on_card = _is_on_card(tensor)
        if func.__name__ != "to":
            to_card, rest, kwargs = func.__name__ == "cuda", [], {}
        elif rest and isinstance(rest[0], torch.Tensor):
            to_card = _is_on_card(rest[0])
        else:
            target = kwargs.get("device", rest[0] if rest and not isinstance(rest[0], torch.dtype) else None)
            if _names_a_gpu(target):
                to_card = True
                rest, kwargs = (
                    (rest, kwargs | {"device": "cpu"}) if "device" in kwargs else (["cpu", *rest[1:]], kwargs)
                )
            elif target is not None and is_the_case():
                to_card = False
        result = tensor.to(*rest, **kwargs) if rest or kwargs else tensor
        if result is tensor and to_card != was_on_card:
            # A large tensor is mostly untouched pages, which a copy would fill.
            result = tensor.clone() if tensor.nbytes <= MAX_FILLED_BYTES else tensor
        return self._placed(result, [tensor], to_card)

    def _placed(self, outcome: Any, inputs: list[torch.Tensor], on_card: bool) -> Any:
        for result in _tensors(outcome) if on_card else ():
            if all(result.untyped_storage() is not each.untyped_storage() for each in inputs):
                vars(result.untyped_storage())["played_by"] = self._mark
        return outcome


def _tensors(nested: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(nested) if isinstance(each, torch.Tensor) and each.layout == torch.strided]


def _is_on_a_real_gpu(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().device.type == "cuda"


def _is_on_card(tensor: torch.Tensor) -> bool:
    return "played_by" in vars(tensor.untyped_storage())


def _names_a_gpu(device: Any) -> bool:
    return isinstance(device, int) or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
