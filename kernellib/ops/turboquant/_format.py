"""The bytes of a slot, which holds one token of one KV head.

    FP8 keys:    D bytes of e4m3          | value codes | step | minimum
    coded keys:  key codes | norm         | value codes | step | minimum

The norm, the step and the minimum are fp16. Codes are a little-endian stream of bits.
"""

from typing import NamedTuple

HEAD_SIZES = (64, 128, 256)
FP8_BITS = 8
NORM_EPSILON = 1e-8
CORRECTION_EPSILON = 1e-16
MIN_STEP = 1e-8


class SlotFormat(NamedTuple):
    head_size: int
    key_bits: int
    value_bits: int

    @property
    def key_fp8(self) -> bool:
        return self.key_bits == FP8_BITS

    @property
    def norm_at(self) -> int:
        return self.head_size * self.key_bits // 8

    @property
    def values_at(self) -> int:
        return self.norm_at + (0 if self.key_fp8 else 2)

    @property
    def step_at(self) -> int:
        return self.values_at + self.head_size * self.value_bits // 8

    @property
    def size(self) -> int:
        return self.step_at + 4
