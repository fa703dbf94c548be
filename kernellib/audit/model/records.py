"""What capture hands to the analysis: one launch, as plain data."""

from dataclasses import dataclass
from typing import Literal

from kernellib.audit.model.derivations import Derivation
from kernellib.audit.model.written import Written


@dataclass(frozen=True)
class ValueRange:
    """Each integer element of a storage is one of `low, low + step, ..., high`."""

    low: int
    high: int
    itemsize: int
    step: int = 1
    # True if any element may really hold any of these values. Otherwise the range is only a bound:
    # good for a proof, but a witness built on it might be one that no input produces.
    attained: bool = True
    # True if element i of the storage holds exactly `low + i * step`, as after `arange`. Never `attained`.
    ordered: bool = False
    # True if no two elements are equal, as in a permutation.
    distinct: bool = False


@dataclass(frozen=True)
class Storage:
    """One allocation at an invented address. With neither `contents` nor `values`, it may hold anything."""

    address: int
    nbytes: int
    contents: bytes | None = None
    values: ValueRange | None = None
    # What its start is known to be a multiple of. CUDA's allocators give 256 bytes.
    alignment: int = 256
    # Set for a `torch.empty` that is not wholly written. Both its regions are empty until its first use.
    written: Written | None = None
    # Each element in terms of the launch's random integers. If it is set, `values` only bounds them.
    derivation: Derivation | None = None


@dataclass(frozen=True)
class TensorArgument:
    """A view that was passed to the kernel. Strides count elements."""

    name: str
    storage: Storage
    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, passed as parameter number `parameter`, whose first 8 bytes are its base address.

    Axes run from the innermost outwards. The innermost is dense, and has no stride.
    """

    parameter: int
    itemsize: int
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    box: tuple[int, ...]


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int


@dataclass(frozen=True)
class Launch:
    kernel: str
    ptx: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    # Little-endian bytes and the source's name for each `.param` of the entry, in order.
    # A parameter whose value is unknown has no bytes. An integer that does not fit
    # its parameter keeps all its bytes, so that the analysis sees the truncation.
    parameters: tuple[bytes, ...]
    parameter_names: tuple[str, ...]
    tensors: tuple[TensorArgument, ...]
    site: SourceLine
    # Blocks per cluster. `grid` counts blocks, not clusters.
    cluster: tuple[int, int, int] = (1, 1, 1)
    # The kernel's symbol in the PTX, where that is a mangled form of `kernel`.
    entry: str | None = None
    tensor_maps: tuple[TensorMap, ...] = ()
    # The integers that were compiled in, where the compiler tells them.
    constants: tuple[int, ...] = ()
    # The shared memory that the launch asks for, on top of what the PTX declares.
    shared_bytes: int = 0
    # Triton's launcher skips an empty grid, which CUDA refuses, and its kernels never let a warp diverge.
    launcher: Literal["cuda", "triton"] = "cuda"
    # Triton's IR, which keeps the narrow integer types that PTX loses.
    ttir: str = ""
    # True for Triton, whose compiler lays out shared memory and places the barriers. In Gluon the author does.
    compiler_manages_shared_memory: bool = False
    # If this is set, the launch is made only for those inputs at which the derivation equals the number.
    count: tuple[Derivation, int] | None = None
