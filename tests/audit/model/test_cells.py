"""Reports on kernels that were written in a notebook."""

import json

import nbformat
import pytest
from nbclient import NotebookClient

CELLS = [
    "import json, torch, triton, triton.language as tl\nfrom kernellib import audit",
    """

@triton.jit
def row_start(row, width):
    return row * width
""",
    """\
%%capture

@triton.jit
def fill(out, width):
    for row in range(tl.program_id(0), tl.program_id(0) + 2):
        tl.store(out + row_start(row, width), 0)
""",
    """ \t
%env UNUSED=1
import cutlass
from cutlass import cute

@cute.kernel
def poke_kernel(mOut: cute.Tensor):
    mOut[cute.arch.thread_idx()[0]] = 0.0

@cute.jit
def poke(mOut):
    poke_kernel(mOut).launch(grid=(1, 1, 1), block=(64, 1, 1))
""",
    """
def case(rows):
    fill[(rows - 1,)](torch.empty(rows, 2**20, dtype=torch.int8, device="cuda"), 2**20)
    poke(cute.runtime.from_dlpack(torch.empty(63, device="cuda")))

def picky(n):
    assert n == 1
""",
    """
report = audit.check(case, rows=4096)
try:
    audit.check(picky, n=range(3))
except audit.CaseError as error:
    print(json.dumps([json.loads(report.to_json()), " ".join(str(report).split()), str(error)]))
""",
]


@pytest.fixture(scope="module")
def printed():
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
    NotebookClient(notebook, kernel_name="python3").execute()
    return json.loads(notebook.cells[-1].outputs[-1]["text"].splitlines()[-1])


def test_lines_count_from_the_top_of_the_cell(printed):
    places = [(it["file"], it["line"], it["source"]) for it in printed[0]["findings"]]
    assert places == [
        ("<cell In[2]>", 5, "return row * width"),
        ("<cell In[4]>", 8, "mOut[cute.arch.thread_idx()[0]] = 0.0"),
    ]


def test_a_helper_and_its_caller_each_have_their_own_cell(printed):
    assert "overflow in fill, line 5 of cell In[2] (in row_start)" in printed[1]
    assert "store to out on line 6 of cell In[3] (in fill)" in printed[1]


def test_an_error_names_the_cell_and_advises_in_python(printed):
    assert 'File "<cell In[5]>", line 7, in picky\n    assert n == 1' in printed[2]
    assert "as in range(64, 100_000, 64)" in printed[2]
