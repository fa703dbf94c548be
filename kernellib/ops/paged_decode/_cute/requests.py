"""Which tokens and which queries a request has, from a block table's lengths or from a plan's spans."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from kernellib.ops._hopper import ptx
from kernellib.ops._hopper.pipeline import SOUND, TOO_LARGE
from kernellib.ops._hopper.ptx import clamp


class Span(NamedTuple):
    """A request's queries see the `tokens` tokens from `first` on. The last of those is the last query's own."""

    pages_at: Int32
    first: Int32
    tokens: Int32
    query_at: Int32
    queries: Int32
    fault: Int32


@dataclass(frozen=True)
class Requests:
    """`mTable` and `mLengths` are [B, pages] and [B], or else a plan's `indices` and its spans, [B, 3]."""

    mTable: cute.Tensor
    mLengths: cute.Tensor
    mOffsets: cute.Tensor | None
    total_queries: Int32
    window: Int32
    query_tokens: int
    page_tokens: int

    @property
    def is_planned(self) -> bool:
        return len(self.mTable.shape) == 1

    @property
    def batch(self) -> Int32:
        return self.mLengths.shape[0]

    def load(self, request: Int32) -> list[Int32]:
        """The three numbers for `span`. Nothing waits for them until then. Past the batch, they are the last's."""
        request = cutlass.min(request, self.batch - 1)
        if self.is_planned:
            return [self.mLengths[request, column] for column in range(3)]
        if self.mOffsets is None:
            return [self.mLengths[request], request * self.query_tokens, (request + 1) * self.query_tokens]
        return [self.mLengths[request], self.mOffsets[request], self.mOffsets[request + 1]]

    def span(self, request: Int32, numbers: list[Int32]) -> Span:
        """Whatever the numbers are, the span lies within the table and the queries."""
        capacity = self.mTable.shape[-1] * self.page_tokens
        if self.is_planned:
            pages_at, first, end = (clamp(number, 0, capacity) for number in numbers)
            return Span(pages_at, first, cutlass.max(end - first, 0), request, Int32(1), Int32(SOUND))
        length, query_from, query_to = numbers
        query_at = clamp(query_from, 0, self.total_queries)
        queries = cutlass.min(clamp(query_to, query_at, self.total_queries) - query_at, self.query_tokens)
        is_sound = (length <= capacity) & (query_from >= 0) & (query_from <= query_to)
        is_sound &= query_to <= cutlass.min(query_at + self.query_tokens, self.total_queries)
        end = ptx.select(is_sound & (queries > 0), clamp(length, 0, capacity), Int32(0))
        tokens = cutlass.min(end, queries + self.window)
        fault = ptx.select(is_sound, Int32(SOUND), Int32(TOO_LARGE))
        return Span(Int32(0), end - tokens, tokens, query_at, queries, fault)

    def page(self, request: Int32, span: Span, token: Int32) -> Int32:
        """The page of one of the span's tokens. Past the span, it is the last token's, or for no span some entry."""
        own = span.first + cutlass.min(token, cutlass.max(span.tokens - 1, 0))
        entry = cutlass.min(span.pages_at + ptx.divide(own, self.page_tokens)[0], self.mTable.shape[-1] - 1)
        return self.mTable[entry] if self.is_planned else self.mTable[request, entry]

    def tokens(self, request: Int32) -> Int32:
        return self.span(request, self.load(request)).tokens
