"""The arguments of a sampling call, and the checks on them."""

import math
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernellib.ops._checks import FLOAT_TYPES, INDEX_TYPES, TensorChecks, check_indices_below, is_whole

# A row has at most 1,024 blocks, and a block must fit one program of the summary, which holds 4,096 tokens.
MAX_VOCABULARY = 2**22
MAX_OUTPUTS = 2**31 - 1
WHOLE_TYPES = (*INDEX_TYPES, torch.int16, torch.int8, torch.uint8)
REAL_TYPES = (*FLOAT_TYPES, torch.float64, *WHOLE_TYPES)
SEED_TYPES = (torch.int64, torch.uint64)
RANGES = {
    "temperature": "a finite number from 0",
    "top_p": "more than 0, and at most 1",
    "min_p": "a number from 0 to 1",
}

Parameter = Tensor | float


class DrawTensors(NamedTuple):
    values: Tensor
    temperature: Tensor | None
    top_k: Tensor | None
    top_p: Tensor | None
    min_p: Tensor | None
    indices: Tensor | None
    seed: Tensor | None
    offset: Tensor | None
    tokens: Tensor
    valid: Tensor | None


class DrawOptions(NamedTuple):
    is_logits: bool
    # What top-p is a share of: the whole row ("joint"), what top-k keeps ("top_k_first"), or what top-k and min-p keep.
    order: str
    has_top_k: bool = False  # Whether any row may have one.
    has_top_p: bool = False
    batch_invariant: bool = False


class RewriteTensors(NamedTuple):
    values: Tensor
    temperature: Tensor | None
    top_k: Tensor | None
    top_p: Tensor | None
    min_p: Tensor | None
    output: Tensor


class RewriteOptions(NamedTuple):
    is_logits: bool
    result: str  # "renorm", "mask" or "softmax"


class Numbers(NamedTuple):
    """The parameters as Python numbers. Each is used only if the call has no tensor for that parameter."""

    temperature_number: float
    top_k_number: int
    top_p_number: float
    min_p_number: float
    seed_number: int
    offset_number: int


def values_name(is_logits: bool) -> str:
    return "logits" if is_logits else "probs"


def split_filters(temperature: Any, top_k: Any, top_p: Any, min_p: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Return the four parameters as tensors or None, and as numbers. The numbers are checked here, at every call."""
    temperatures = top_ks = top_ps = min_ps = None
    if type(temperature) is not float:
        temperatures, temperature = _split("temperature", temperature)
    if type(top_k) is not int:
        top_ks, top_k = (top_k, 0) if isinstance(top_k, Tensor) else (None, _whole("top_k", top_k))
    if type(top_p) is not float:
        top_ps, top_p = _split("top_p", top_p)
    if type(min_p) is not float:
        min_ps, min_p = _split("min_p", min_p)
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature is {temperature}; expected {RANGES['temperature']}")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p is {top_p}; expected {RANGES['top_p']}")
    if not 0 <= min_p <= 1:
        raise ValueError(f"min_p is {min_p}; expected {RANGES['min_p']}")
    numbers = (temperature, top_k if 0 < top_k < MAX_VOCABULARY else 0, top_p, min_p)
    return (temperatures, top_ks, top_ps, min_ps), numbers


def _split(name: str, value: object) -> tuple[Tensor | None, float]:
    if isinstance(value, Tensor):
        return value, 1.0
    if not isinstance(value, Real) or isinstance(value, bool):
        raise ValueError(f"{name} is {value!r}; expected a number, or a tensor with one for each row")
    return None, float(value)


def _whole(name: str, value: Any) -> int:
    if not is_whole(value):
        raise ValueError(f"{name} is {value!r}; expected a whole number, or a tensor of them")
    return int(value)


def split_seed(seed: Any, offset: Any) -> tuple[tuple[Any, Any], tuple[int, int]]:
    is_tensor = type(seed) is not int and isinstance(seed, Tensor)  # `isinstance` is slow when it fails.
    if offset is not None and is_tensor != isinstance(offset, Tensor):
        kinds = f"seed has the type {type(seed).__name__}, and offset {type(offset).__name__}"
        raise ValueError(f"{kinds}; expected two ints or two tensors. A tensor of length 1 serves every output")
    if is_tensor:
        return (seed, offset), (0, 0)
    return (None, None), (_word("seed", seed), 0 if offset is None else _word("offset", offset))


def _word(name: str, value: Any) -> int:
    word = value if type(value) is int else _whole(name, value)
    if not -(2**63) <= word < 2**64:
        raise ValueError(f"{name} is {word}; expected a number that fits 64 bits")
    return word - 2**64 if word >= 2**63 else word


def check_rows(call: DrawTensors | RewriteTensors, is_logits: bool) -> TensorChecks:
    checks, name = TensorChecks(), values_name(is_logits)
    checks.require(name, call.values, "rows vocabulary", FLOAT_TYPES)
    rows, vocabulary = call.values.shape
    if not 0 < vocabulary <= MAX_VOCABULARY:
        raise ValueError(f"{name} has {vocabulary:,} tokens a row; expected 1 to {MAX_VOCABULARY:,}")
    for field in ("temperature", "top_k", "top_p", "min_p"):
        if (tensor := getattr(call, field)) is None:
            continue
        expected = f"expected a Python number, or a 1D tensor with one value for each of the {rows} rows of {name}"
        if tensor.ndim == 0:
            raise ValueError(f"{field} is a 0-dimensional tensor; {expected}")
        if tensor.ndim > 1:
            raise ValueError(f"{field} is a {tensor.ndim}D tensor of shape {list(tensor.shape)}; {expected}")
        if len(tensor) != rows:
            raise ValueError(f"batch size mismatch: {field} has length {len(tensor)}; {expected}")
        checks.require(field, tensor, "rows", WHOLE_TYPES if field == "top_k" else REAL_TYPES)
    return checks


def check_draw(call: DrawTensors, options: DrawOptions) -> None:
    checks = check_rows(call, options.is_logits)
    checks.allow("indices", call.indices, "outputs", INDEX_TYPES)
    outputs = len(call.tokens)
    if outputs > MAX_OUTPUTS:
        raise ValueError(f"the call asks for {outputs:,} tokens; expected at most {MAX_OUTPUTS:,}, so split the batch")
    for name, words in (("seed", call.seed), ("offset", call.offset)):
        checks.allow(name, words, f"{name}s", SEED_TYPES)
        if words is not None and len(words) not in (1, outputs):
            raise ValueError(f"{name} has length {len(words)}; expected 1, or one for each of the {outputs} outputs")
    keys = max(1 if words is None else len(words) for words in (call.seed, call.offset))
    if options.batch_invariant and keys < outputs:
        raise ValueError(
            f"batch_invariant is True, but all {outputs} outputs share one seed and offset, and would get the same "
            "random numbers; expected tensors with a seed or an offset for each output"
        )


def check_contents(call: DrawTensors | RewriteTensors, options: object) -> None:
    """Check each row's parameters against the same ranges as Python numbers, and `indices` against the rows."""
    in_range = {
        "temperature": lambda values: (values >= 0) & values.isfinite(),
        "top_p": lambda values: (values > 0) & (values <= 1),
        "min_p": lambda values: (values >= 0) & (values <= 1),
    }
    for name, test in in_range.items():
        if (values := getattr(call, name)) is not None and len(outside := (~test(values)).nonzero()):
            row = int(outside[0])
            raise ValueError(f"{name}[{row}] is {values[row].item()}; expected {RANGES[name]}")
    if isinstance(call, DrawTensors) and call.indices is not None:
        check_indices_below("indices", call.indices, len(call.values), "rows")
