"""Which thread each lane hears from in a shuffle, and which bytes it holds of a matrix in shared memory."""

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.symbolic.expression import Expr, table
from kernellib.audit.analysis.symbolic.rewrite import from_threads

SHUFFLE_MODES = ("up", "down", "bfly", "idx")


def shuffle_sources(mode: str, selectors: list[int], controls: list[int]) -> tuple[list[int], list[int]]:
    """Each thread's source in `shfl.sync`, and whether that lane was in range."""
    sources, valid = [], []
    for thread, (selector, control) in enumerate(zip(selectors, controls, strict=True)):
        lane, selector, segment = thread % WARP_SIZE, selector & 31, control >> 8 & 31
        limit = (lane & segment) | (control & 31 & ~segment)
        source = {
            "up": lane - selector,
            "down": lane + selector,
            "bfly": lane ^ selector,
            "idx": (lane & segment) | (selector & ~segment),
        }[mode]
        in_range = source >= limit if mode == "up" else source <= limit
        sources.append(thread - lane + source if in_range else thread)
        valid.append(int(in_range))
    return sources, valid


def matrix_addresses(row_address: Expr, matrix: int, n_threads: int, *, transposed: bool) -> list[Expr]:
    """Where a thread's register of an 8 x 8 matrix of 16-bit elements lies: as one piece, or transposed as two."""
    threads = range(n_threads)

    def row_start(rows: list[int]) -> Expr:
        return from_threads([t - t % WARP_SIZE + 8 * matrix + rows[t] for t in threads])(row_address)

    if not transposed:
        return [row_start([t % WARP_SIZE // 4 for t in threads]) + table([4 * (t % 4) for t in threads])]
    column = table([2 * (t % WARP_SIZE // 4) for t in threads])
    return [row_start([2 * (t % 4) + half for t in threads]) + column for half in (0, 1)]
