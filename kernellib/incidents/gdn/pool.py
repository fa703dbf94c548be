"""The state pool of a gated delta rule layer, and where an int32 offset into it lands."""

from dataclasses import dataclass

from kernellib.limits import Limit, index_limit, wrap

KEY_HEADS = 16
HEAD_SIZE = 128
HEAD_ELEMENTS = HEAD_SIZE * HEAD_SIZE
# The value heads of each model, without tensor parallelism.
MODELS = {"Qwen3-Next-80B-A3B": 32, "Qwen3.5-35B-A3B": 32, "Qwen3.5-27B": 48, "Qwen3.5-122B-A10B": 64}
STATE_BYTES = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True)
class Pool:
    heads: int
    dtype: str = "float32"
    # vLLM keeps other state in the same page, which comes to one head's worth in a 32-head fp32 pool.
    padding_heads: int = 0

    def __post_init__(self) -> None:
        if self.dtype not in STATE_BYTES:
            raise ValueError(f"the state's dtype is {self.dtype!r}; expected {' or '.join(map(repr, STATE_BYTES))}")
        if not (isinstance(self.padding_heads, int) and self.padding_heads >= 0):
            raise ValueError(f"padding_heads is {self.padding_heads!r}; expected a whole number, 0 or more")

    @classmethod
    def of(cls, model: str, dtype: str, padding_heads: int) -> "Pool":
        if model not in MODELS:
            raise ValueError(f"model is {model!r}; expected one of {', '.join(MODELS)}")
        return cls(MODELS[model], dtype, padding_heads)

    @property
    def itemsize(self) -> int:
        return STATE_BYTES[self.dtype]

    @property
    def slot_stride(self) -> int:
        return (self.heads + self.padding_heads) * HEAD_ELEMENTS

    @property
    def strides(self) -> tuple[int, ...]:
        return (self.slot_stride, HEAD_ELEMENTS, HEAD_SIZE, 1)

    def shape(self, slots: int) -> tuple[int, ...]:
        return (slots, self.heads, HEAD_SIZE, HEAD_SIZE)

    def slots_in(self, gigabytes: float) -> int:
        return int(gigabytes * 1e9) // (self.slot_stride * self.itemsize)

    @property
    def limit(self) -> Limit:
        return self._limit("int32")

    @property
    def first_silent_slot(self) -> int:
        """The first slot whose offsets have all passed 2**32, and so land inside the pool again."""
        return self._limit("uint32").first_failing_start

    def head_offsets(self, slot: int, index_type: str = "int64") -> list[int]:
        """Where a kernel with that index type finds each head of a slot, in elements from the pool's start."""
        return [wrap(slot * self.slot_stride + head * HEAD_ELEMENTS, index_type) for head in range(self.heads)]

    def stray_offsets(self, slot: int, index_type: str = "int32") -> list[int]:
        """Where the heads that miss their slot land instead, lowest first."""
        return sorted(set(self.head_offsets(slot, index_type)) - set(self.head_offsets(slot)))

    def _limit(self, index_type: str) -> Limit:
        limit = index_limit(self.shape(1), self.strides, itemsize=self.itemsize, index_type=index_type)
        assert limit is not None, "the slot stride is never 0"
        return limit
