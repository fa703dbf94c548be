"""Compares the launches of an ordinary run with those that a run with a varying size predicts.

Native code can tell a varying size from an `int`, and a library may keep state between calls. If either changed a
launch, it shows here.
"""

import zlib
from typing import NamedTuple

from kernellib.audit.model.ranges.launches import VaryingParameter
from kernellib.audit.model.ranges.polynomials import Polynomial, value_at
from kernellib.audit.model.ranges.varying import polynomial_of
from kernellib.audit.model.records import Launch

# Mock addresses start here, and differ from run to run.
_FIRST_ADDRESS = 2**46


class Fingerprint(NamedTuple):
    """A launch's code, grid, storage sizes and arguments. An argument that is not compared is None."""

    code: int
    numbers: tuple[int | None, ...]


class VaryingFingerprint(NamedTuple):
    code: int
    numbers: tuple[Polynomial | None, ...]

    def predicts(self, found: Fingerprint, size: int) -> bool:
        if self.code != found.code or len(self.numbers) != len(found.numbers):
            return False
        pairs = zip(self.numbers, found.numbers, strict=True)
        return all(ours is None or theirs is None or value_at(ours, size) == theirs for ours, theirs in pairs)


def fingerprint(launch: Launch) -> Fingerprint:
    extents = (tensor.storage.nbytes for tensor in launch.tensors)
    return Fingerprint(zlib.crc32(launch.ptx.encode()), (*launch.grid, *extents, *map(_argument, launch.parameters)))


def varying_fingerprint(launch: Launch) -> VaryingFingerprint:
    code, numbers = fingerprint(launch)
    return VaryingFingerprint(code, tuple(None if it is None else polynomial_of(it) for it in numbers))


def _argument(data: bytes) -> int | None:
    if isinstance(data, VaryingParameter):
        return data.number  # type: ignore[return-value]
    number = int.from_bytes(data, "little", signed=True)
    return number if data and abs(number) < _FIRST_ADDRESS else None
