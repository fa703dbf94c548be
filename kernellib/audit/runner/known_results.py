"""Remembers the results of launches, since loops and autotune configurations often repeat one."""

import hashlib
import io
import pickle
from dataclasses import replace
from typing import Any

from kernellib.audit.model.findings import LaunchResult
from kernellib.audit.model.ranges.launches import VaryingParameter
from kernellib.audit.model.ranges.parts import Tracker
from kernellib.audit.model.ranges.varying import Varying
from kernellib.audit.model.records import Launch

_MOST_REMEMBERED = 4096


class KnownResults:
    """A launch may come again with new addresses, which change nothing but the names of the writes."""

    def __init__(self) -> None:
        # Each result, with the addresses of its launch's storages.
        self._results: dict[bytes, tuple[LaunchResult, list[int]]] = {}

    def __len__(self) -> int:
        return len(self._results)

    def get(self, key: bytes, launch: Launch) -> LaunchResult | None:
        if key not in self._results:
            return None
        result, earlier = self._results[key]
        moved = dict(zip(earlier, _storage_addresses(launch), strict=True))
        return replace(
            result, writes=tuple(replace(it, storage_address=moved[it.storage_address]) for it in result.writes)
        )

    def add(self, key: bytes, launch: Launch, result: LaunchResult) -> None:
        self._results[key] = (result, _storage_addresses(launch))
        if len(self._results) > _MOST_REMEMBERED:
            del self._results[next(iter(self._results))]


def key_of(launch: Launch, *settings: object) -> bytes:
    """A launch may hold megabytes of contents, so it is not kept itself."""
    pickler = _Pickler(stream := io.BytesIO())
    # Otherwise the bytes would depend on which equal parts are one object.
    pickler.fast = True
    pickler.dump((_without_addresses(launch), settings))
    return hashlib.sha256(stream.getbuffer()).digest()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A number that depends on the size counts as its formula. Pickling it as usual would fix its value."""
        if issubclass(type(value), Varying):
            return tuple, (value.polynomial,)
        return (tuple, ()) if type(value) is Tracker else NotImplemented


def _storage_addresses(launch: Launch) -> list[int]:
    return list(dict.fromkeys(tensor.storage.address for tensor in launch.tensors))


def _without_addresses(launch: Launch) -> Launch:
    places = _storage_addresses(launch)
    tensors = tuple(
        replace(
            it,
            address=it.address - it.storage.address,
            storage=replace(it.storage, address=places.index(it.storage.address)),
        )
        for it in launch.tensors
    )
    # A TMA descriptor is its base address, padded with zeros.
    pointers = {tensor.name: tensor.address for tensor in launch.tensors}
    named = zip(launch.parameter_names, launch.parameters, strict=True)
    parameters = tuple(b"" if _is_address(it, pointers.get(name)) else it for name, it in named)
    return replace(launch, tensors=tensors, parameters=parameters)


def _is_address(parameter: bytes, address: int | None) -> bool:
    is_plain = type(address) is int and not isinstance(parameter, VaryingParameter)
    return is_plain and address == int.from_bytes(parameter, "little")
