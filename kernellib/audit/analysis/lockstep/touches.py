"""The words of a cluster's shared memory that one instruction touches, and where two such accesses meet."""

import hashlib
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.lockstep.values import NotInStepError

WORD_BYTES = 4
_SEVERAL = -1
_MOST_WORDS = 1 << 22
# A "copy" is a store that ends at a wait for its group, and a "signal" one that ends with a phase of an mbarrier.
Kind = Literal["load", "store", "atomic", "copy", "signal", "init", "arrive", "wait"]
# An earlier and a later access of these kinds need no order. A wait is ordered after the arrivals by its phase.
_COMPATIBLE = {("load", "load"), ("atomic", "atomic"), ("arrive", "arrive"), ("arrive", "wait")}


@dataclass(frozen=True, eq=False)
class Touch:
    """It has an entry for each word and each warp that touches it, sorted by word."""

    kind: Kind
    words: np.ndarray
    warps: np.ndarray
    threads: np.ndarray  # The warp's one thread that touches the word, or `_SEVERAL`.


class Touches:
    """Threads and words are numbered through the whole cluster. Equal accesses of one line get one `Touch`."""

    def __init__(self, n_blocks: int, block_threads: int, block_bytes: int) -> None:
        self.n_blocks, self.block_warps, self.block_bytes = n_blocks, block_threads // WARP_SIZE, block_bytes
        self.n_warps, self.n_words = n_blocks * self.block_warps, n_blocks * block_bytes // WORD_BYTES
        self._made: dict[tuple[Kind, int, int, bytes], Touch] = {}
        self._meetings: dict[tuple[Touch, Touch], np.ndarray | None] = {}

    def of(self, kind: Kind, line: int, threads: np.ndarray, starts: np.ndarray, nbytes: int) -> Touch:
        """`starts` has a column for each of the `threads`, with the bytes at which its access may start."""
        key = (kind, line, nbytes, hashlib.sha256(threads.tobytes() + starts.tobytes()).digest())
        if key not in self._made:
            if starts.size * nbytes > _MOST_WORDS * WORD_BYTES:
                raise NotInStepError("an access may touch too many words")
            self._made[key] = self._new(kind, threads, words_of(starts, nbytes))
        return self._made[key]

    def _new(self, kind: Kind, threads: np.ndarray, words: np.ndarray) -> Touch:
        n_threads = self.n_warps * WARP_SIZE
        words, threads = np.divmod(np.unique(words * n_threads + threads[:, None]), n_threads)
        if kind in ("store", "copy", "signal", "init") and (words[1:] == words[:-1]).any():
            raise NotInStepError("two threads may store to one word")
        _, firsts, counts = np.unique(words * n_threads + threads // WARP_SIZE, return_index=True, return_counts=True)
        return Touch(kind, words[firsts], threads[firsts] // WARP_SIZE, np.where(counts > 1, _SEVERAL, threads[firsts]))

    def sources(self, touch: Touch) -> np.ndarray:
        """The warp under which each entry's end is known. A signal ends for a whole block, named by its first warp."""
        return (
            touch.words * WORD_BYTES // self.block_bytes * self.block_warps if touch.kind == "signal" else touch.warps
        )

    def meeting(self, earlier: Touch, later: Touch) -> np.ndarray | None:
        """Which sources of the earlier access each warp of the later one must know to have ended, if there are any."""
        if (earlier, later) not in self._meetings:
            is_compatible = (earlier.kind, later.kind) in _COMPATIBLE
            self._meetings[earlier, later] = None if is_compatible else self._meeting(earlier, later)
        return self._meetings[earlier, later]

    def _meeting(self, earlier: Touch, later: Touch) -> np.ndarray | None:
        if earlier.words[-1] < later.words[0] or later.words[-1] < earlier.words[0]:
            return None
        firsts = earlier.words.searchsorted(later.words)
        counts = earlier.words.searchsorted(later.words, "right") - firsts
        if not counts.any():
            return None
        second = np.arange(len(counts)).repeat(counts)
        first = firsts[second] + np.arange(len(second)) - (counts.cumsum() - counts)[second]
        is_own = (earlier.threads[first] == later.threads[second]) & (earlier.threads[first] != _SEVERAL)
        needed = ~is_own | (earlier.kind == "signal")
        found = np.zeros((self.n_warps, self.n_warps), bool)
        found[self.sources(earlier)[first[needed]], later.warps[second[needed]]] = True
        return found


def whole_warps(threads: np.ndarray) -> np.ndarray:
    return threads.reshape(-1, WARP_SIZE).sum(axis=1) == WARP_SIZE


def words_of(starts: np.ndarray, nbytes: int) -> np.ndarray:
    """With a further axis. An access of less than a word is aligned, and so lies within one."""
    return starts[..., None] // WORD_BYTES + np.arange(-(-nbytes // WORD_BYTES))
