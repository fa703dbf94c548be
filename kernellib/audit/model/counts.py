"""An integer that Python reads back from a tensor, such as a total length, and that differs from input to input."""

from dataclasses import dataclass, field
from typing import Literal

from kernellib.audit.model.records import SourceLine

# Among the sizes of a run, these keys are for the auditor and not for the case. No argument can have such a name.
# A `Count`, and the number that Python is to get for it.
WHICH, NUMBER = "which count", "the count"
# Where to put every element of each uniform draw's sample: at an end of its range, or as near to a number as it goes.
DRAWS = "all the draws"
Draws = Literal["low", "high"] | int


@dataclass(frozen=True)
class Count:
    where: SourceLine
    # These hold all that it can be. None if it is not one integer with known bounds.
    values: range | None
    # Whether Python got its value in the sample of the inputs, and not an unknown one.
    is_sampled: bool = field(compare=False)
    # Whether that value is its upper bound, as for `lengths.max()`.
    is_at_its_highest: bool = field(default=False, compare=False)
