"""Groups the accesses that come from one line of source."""

from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.explain.explainer import location_of
from kernellib.audit.model.records import Launch, SourceLine

Site = tuple[SourceLine, tuple[SourceLine, ...], str, str]


def site_of(access: MemoryAccess, launch: Launch) -> Site:
    """One line of source becomes many instructions, and is reported once for each tensor."""
    location = location_of(access.instruction, launch)
    return location.source, location.inlined_at, access.operation, access.tensor.name
