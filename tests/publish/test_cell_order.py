"""A cell can be run again after any other."""

import symtable

import nbformat
import pytest

from kernellib.publish.running import find


@pytest.mark.parametrize("name", ["audit_your_kernel", "field_survey", "first", "01", "01b", "01c", "02d", "08", "08b"])
def test_no_cell_reads_a_name_that_several_others_assign(name):
    cells = [cell for cell in nbformat.read(find(name), as_version=4).cells if cell.cell_type == "code"]
    assigned, read = {}, {}
    for cell in cells:
        scopes = [symtable.symtable(cell.source, cell.id, "exec")]
        assigned[cell.id] = {it.get_name() for it in scopes[0].get_symbols() if it.is_assigned() or it.is_imported()}
        for scope in scopes:
            scopes += scope.get_children()
        symbols = [symbol for scope in scopes for symbol in scope.get_symbols()]
        read[cell.id] = {it.get_name() for it in symbols if it.is_global() and it.is_referenced()} - assigned[cell.id]
    for reader, names in read.items():
        for each in names:
            writers = [writer for writer in assigned if each in assigned[writer]]
            assert len(writers) <= 1, f"{reader} reads {each}, which {writers} assign"
