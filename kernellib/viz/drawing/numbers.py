"""A variable's values as an array, and as the text that a picture writes into its cells."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

# "hex", "bits", a format such as ".3f", or the widths of bit fields from the highest down, such as (1, 2, 1).
Format = str | Sequence[int] | None


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    values: np.ndarray
    # The bits of each value as it is stored, which for bfloat16 and FP8 are not those of `values`.
    bits: np.ndarray
    format: Format

    @property
    def shows_bits(self) -> bool:
        return self.format in ("hex", "bits") or not isinstance(self.format, str | None)

    def texts(self) -> list[str]:
        if self.shows_bits:
            return [self._bit_text(bits) for bits in self.bits.ravel().tolist()]
        return [self.text(value) for value in self.values.ravel().tolist()]

    def shorter_texts(self) -> list[str]:
        """Floats with a fixed number of decimals, which keeps three digits of the largest only."""
        largest = np.abs(self.values[np.isfinite(self.values)]).max(initial=0)
        if self.format is not None or self.values.dtype.kind != "f" or not 0.01 <= largest < 1000:
            return self.texts()
        return replace(self, format=f"z.{min(2 - int(np.floor(np.log10(largest))), 3)}f").texts()

    def text(self, value: Any) -> str:
        if isinstance(value, bool):
            return "T" if value else "F"
        if not np.isfinite(float(value)):
            return "NaN" if np.isnan(value) else "∞" if value > 0 else "-∞"
        if isinstance(self.format, str) and not self.shows_bits:
            return format(value, self.format)
        if isinstance(value, int):
            return f"{value:,}" if abs(value) > 9999 else str(value)
        return f"{value:.0f}" if 1000 <= abs(value) < 1e5 else f"{value:.3g}".replace("e-0", "e-").replace("e+0", "e+")

    @property
    def summary(self) -> str:
        """Such as "runs from -1 to 3, with 2 at -∞"."""
        values = self.values
        if values.size < 2:
            return f"is {self.texts()[0]}" if values.size else "is empty"
        if values.dtype == bool:
            return f"is true in {values.sum():,} of {values.size:,} lanes"
        if self.shows_bits:
            return f"has {self.bits.itemsize * 8}-bit words, {len(np.unique(self.bits)):,} of them distinct"
        finite = values[np.isfinite(values)]
        counts = {"-∞": np.isneginf(values).sum(), "∞": np.isposinf(values).sum(), "NaN": np.isnan(values).sum()}
        others = " and ".join(
            f"{name} in {number:,} of {values.size:,} lanes" for name, number in counts.items() if number
        )
        if not finite.size:
            return f"is {others}"
        low, high = self.text(finite.min().item()), self.text(finite.max().item())
        span = f"runs from {low} to {high}" if low != high else f"is {low}" if others else f"is {low} throughout"
        return f"{span}, with {others}" if others else span

    def _bit_text(self, bits: int) -> str:
        size = self.bits.itemsize * 8
        # Small codes often sit in wide integers, whose leading zeros say nothing.
        if self.values.dtype.kind != "f":
            size = next(n for n in (4, 8, 16, 32, 64) if int(self.bits.max()) < 2**n)
        if isinstance(self.format, str | None):
            return f"{bits:0{size // 4}X}" if self.format == "hex" else f"{bits:0{size}b}"
        digits = f"{bits:0{sum(self.format)}b}"
        return " ".join(digits[first:end] for first, end in pairwise(accumulate(self.format, initial=0)))


def as_variable(name: str, given: Any, format: Format) -> Variable:
    """`given` is a number, a list, or a numpy or torch array."""
    bits = None
    if hasattr(given, "detach"):
        import torch  # It is loaded already, since this is one of its tensors.

        given = given.detach().cpu()
        if given.is_floating_point() and given.itemsize < 4:
            bits = given.view(torch.int16 if given.itemsize == 2 else torch.uint8).numpy()
            given = given.float()
    values = np.asarray(given)
    if values.dtype.kind not in "biuf":
        raise TypeError(f"{name} holds values of type {values.dtype}; expected integers, floats or booleans")
    bits = values if bits is None else bits
    variable = Variable(name, values, bits.view(f"u{bits.itemsize}"), format)
    if not isinstance(format, str | None) and int(variable.bits.max(initial=0)) >= 2 ** sum(format):
        raise ValueError(f"the bit fields of {name} add up to {sum(format)} bits, but its values need more")
    return variable
