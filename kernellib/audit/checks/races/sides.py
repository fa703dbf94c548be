"""One of the two accesses that a question about a race speaks of."""

from collections.abc import Callable
from dataclasses import dataclass

from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.sites import Site
from kernellib.audit.analysis.footprints import Footprint
from kernellib.audit.analysis.symbolic.expression import Expr


@dataclass(frozen=True)
class Side:
    """The footprint's extras are the thread, the instruction's position, and then the registers that it stores.

    `own` puts an expression of the execution or of the footprint in this side's terms.
    """

    footprint: Footprint
    site: Site
    own: Callable[[Expr], Expr]

    @property
    def access(self) -> MemoryAccess:
        return self.footprint.access

    @property
    def offset(self) -> Expr:
        return self.own(self.footprint.offset)

    @property
    def nbytes(self) -> Expr:
        return self.own(self.footprint.nbytes)

    @property
    def live(self) -> Expr:
        return self.own(self.footprint.live)

    @property
    def thread(self) -> Expr:
        return self.own(self.footprint.extras[0])

    @property
    def position(self) -> Expr:
        return self.own(self.footprint.extras[1])

    @property
    def stored(self) -> tuple[Expr, ...]:
        return tuple(map(self.own, self.footprint.extras[2:]))
