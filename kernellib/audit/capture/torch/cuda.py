"""Mocks for `torch.cuda`: one card, on which streams and events do nothing."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, Self

import torch

from kernellib.audit.capture import patches, recording, unknown
from kernellib.audit.capture.card import attributes, driver
from kernellib.audit.model.devices import Device

_RealGenerator = torch.Generator


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _always(value: Any) -> Any:
    return lambda *args, **kwargs: value


class Properties(SimpleNamespace):
    """What `torch.cuda.get_device_properties` returns."""


class _Context(nullcontext[None]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


class _Event:
    __init__ = wait = _nothing
    _may_be_pending = False

    def record(self, stream: Any = None) -> None:
        self._may_be_pending = True

    def synchronize(self) -> None:
        self._may_be_pending = False

    def query(self) -> bool:
        """Only the first answer may be no, so that a loop that polls comes to an end."""
        is_done, self._may_be_pending = not self._may_be_pending or bool(unknown.scalar(bool)), False
        return is_done

    def elapsed_time(self, end: Self) -> Any:
        return unknown.scalar(float)


class _Stream:
    cuda_stream = stream_id = device_index = priority = 0
    device = torch.device("cuda", 0)
    __init__ = __exit__ = wait_event = wait_stream = synchronize = _nothing
    is_capturing = _always(False)
    _was_busy_in: object = None

    def query(self) -> bool:
        """It never says no twice in a row, so that a loop that polls comes to an end."""
        this_call = recording.current().branches
        is_done = self._was_busy_in is this_call or bool(unknown.scalar(bool))
        self._was_busy_in = None if is_done else this_call
        return is_done

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event

    def __enter__(self) -> Self:
        return self


class _Graph:
    __init__ = capture_begin = capture_end = reset = pool = _nothing

    def replay(self) -> None:
        reason = "A CUDA graph is replayed, and its tensors may have changed since it was captured."
        recording.current().gap(reason, covered="its launches as they were captured")


class _AnyGenerator(type(_RealGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _RealGenerator)


class _Generator(_RealGenerator, metaclass=_AnyGenerator):
    """Samples are drawn on the CPU, whatever the device."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _RealGenerator()


def _typed_constructor(name: str) -> type:
    dtype = getattr(torch, name).dtype

    def build(cls: type, *args: Any, device: Any = None) -> torch.Tensor:
        if all(isinstance(size, int) for size in args):
            return torch.empty(args or (0,), dtype=dtype, device="cuda")
        return torch.tensor(args[0], dtype=dtype, device="cuda")

    return type(name, (), {"__new__": build, "dtype": dtype, "__module__": "torch.cuda"})


def install(device: Device) -> None:
    memory_bytes, limits = device.memory_gib * 2**30, attributes.by_name(device)
    properties = Properties(
        name=device.name,
        major=device.capability[0],
        minor=device.capability[1],
        total_memory=memory_bytes,
        multi_processor_count=device.n_multiprocessors,
        max_threads_per_multi_processor=limits["MAX_THREADS_PER_MULTIPROCESSOR"],
        max_threads_per_block=limits["MAX_THREADS_PER_BLOCK"],
        regs_per_multiprocessor=limits["MAX_REGISTERS_PER_MULTIPROCESSOR"],
        shared_memory_per_block=limits["MAX_SHARED_MEMORY_PER_BLOCK"],
        shared_memory_per_block_optin=limits["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"],
        shared_memory_per_multiprocessor=limits["MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"],
        L2_cache_size=limits["L2_CACHE_SIZE"],
        warp_size=limits["WARP_SIZE"],
        uuid=driver.UUID,
        gcnArchName=device.name,
        is_integrated=0,
    )
    stream, generator = _Stream(), _RealGenerator()
    in_cuda = _answers(
        {
            "is_bf16_supported": True,
            "is_current_stream_capturing": False,
            "current_device _exchange_device _maybe_exchange_device initial_seed": 0,
            "get_device_properties": properties,
            "get_device_name": device.name,
            "default_stream": stream,
            "get_rng_state": generator.get_state(),
            "init _lazy_init set_device graph_pool_handle": None,
            "manual_seed manual_seed_all set_rng_state reset_max_memory_allocated": None,
        }
    )
    in_cuda |= _contexts("device", "device_of", "stream", "graph")
    in_cuda["mem_get_info"] = lambda *args, **kwargs: (unknown.scalar(int), memory_bytes)
    in_cuda |= {"CUDAGraph": _Graph, "default_generators": (generator,)}
    for kind in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"):
        in_cuda[f"{kind}Tensor"] = _typed_constructor(f"{kind}Tensor")
    in_streams = {"Stream": _Stream, "ExternalStream": _Stream, "Event": _Event}
    in_accelerator = _answers(
        {"current_device_index": 0, "set_device_index": None, "current_accelerator": torch.device("cuda")}
    )
    for owner, mocks in (
        (torch.cuda, _in_both(device, stream) | in_cuda | in_streams),
        (torch.cuda.streams, in_streams),
        (torch.cuda.nvtx, _answers({"range_push range_pop mark": None})),
        (torch.accelerator, _in_both(device, stream) | in_accelerator | _contexts("device_index")),
        (torch.Tensor, {"record_stream": _nothing}),
        (torch, {"Generator": _Generator}),
    ):
        for name, mock in mocks.items():
            patches.replace(owner, name, mock)
    # torch's CPU builds lack this function, and have no CUDA version.
    patches.add(torch._C, "_cuda_getCurrentRawStream", _always(0))
    patches.replace(torch.version, "cuda", torch.version.cuda or "12.8")


def _in_both(device: Device, stream: _Stream) -> dict[str, Any]:
    """What `torch.cuda` and `torch.accelerator` have in common."""
    mocks = _answers(
        {
            "is_available": True,
            "device_count": 1,
            "get_device_capability": device.capability,
            "current_stream": stream,
            "synchronize set_stream empty_cache reset_peak_memory_stats": None,
        }
    )
    for counter in ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"):
        mocks[counter] = lambda *args, **kwargs: unknown.scalar(int)
    return mocks


def _contexts(*names: str) -> dict[str, Any]:
    return {name: type(name, (_Context,), {"__module__": "torch.cuda"}) for name in names}


def _answers(by_names: dict[str, Any]) -> dict[str, Any]:
    """Each name gets a function of its own, since torch's compiler tells them apart by identity as it is imported."""
    return {name: _always(value) for names, value in by_names.items() for name in names.split()}
