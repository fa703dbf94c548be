"""Tools for a notebook that look inside a case: its steps, its tiles, its PTX and its results."""

from kernellib.workbench._definitions import EditError
from kernellib.workbench._problems import KernelError
from kernellib.workbench.cells import edit_cell
from kernellib.workbench.checking import check
from kernellib.workbench.compiled import ptx
from kernellib.workbench.edits import Edits, edit
from kernellib.workbench.results import Check
from kernellib.workbench.stepper import step
from kernellib.workbench.tiles import tiles

__all__ = ["Check", "EditError", "Edits", "KernelError", "check", "edit", "edit_cell", "ptx", "step", "tiles"]
