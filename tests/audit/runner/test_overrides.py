"""What the caller has set in an imported module reaches the auditor's process, or is refused."""

import importlib
import sys

import pytest
import triton
import triton.language as tl

from kernellib import audit
from kernellib.incidents.gdn import cases as gdn_cases
from kernellib.ops.gdn import _triton_kernel

LIBRARY = """
import importlib.machinery, os, sys
import torch, triton, triton.language as tl

BLOCK = 64
FROM_ENVIRONMENT = int(os.environ.get("NO_SUCH_VARIABLE", 1))
BY_CARD = 2 if torch.cuda.is_available() else 3
N_PROGRAMS = torch.cuda.get_device_properties(0).multi_processor_count if torch.cuda.is_available() else 1
SHIFT = tl.constexpr(0)
_ready = False

class MadeUp:
    # It serves a module that has no file, as six does.
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self) if name == "users_made_up" else None
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        module.answer = 42

sys.meta_path.append(MadeUp())
from users_made_up import answer

class Tuning:
    warps = 1

@triton.jit
def place(BLOCK: tl.constexpr):
    return tl.arange(0, BLOCK) + SHIFT

@triton.autotune([triton.Config({"BLOCK": 32})], key=[])
@triton.jit
def tuned(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 0)

@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + place(BLOCK), 0)

def prepare():
    global _ready
    assert not _ready
    _ready = True

def case():
    prepare()
    out = torch.empty(4096, device="cuda")
    fill[(FROM_ENVIRONMENT, BY_CARD, N_PROGRAMS)](out, BLOCK, num_warps=Tuning.warps)
    tuned[lambda meta: (meta["BLOCK"],)](out)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (tmp_path / "users_kernels.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield importlib.import_module("users_kernels")
    del sys.modules["users_kernels"], sys.modules["users_made_up"]


@triton.jit
def before_the_start(BLOCK: tl.constexpr):
    return tl.arange(0, BLOCK) - 1


def test_constants_of_every_kind_are_carried_and_the_modules_own_state_is_not(library, monkeypatch):
    library.prepare()
    library.FROM_ENVIRONMENT, library.BY_CARD, library.Tuning.warps = 5, 7, 2
    library.tuned.configs = [triton.Config({"BLOCK": 256})]
    library.N_PROGRAMS = 1
    monkeypatch.setattr(_triton_kernel, "TILE_ELEMENTS", 4096)

    def case():
        # A module that is first imported while the case runs gets its settings too.
        importlib.import_module("users_kernels").case()
        gdn_cases.any_slot(slots=4, batch=1, heads=32)

    fill, tuned, gdn = audit.launches(case)
    assert (fill.grid, fill.block[0], tuned.grid[0]) == ((5, 7, 132), 64, 256)
    assert gdn.grid[0] == 32 * 128 * 128 // 4096


def test_a_replaced_helper_is_audited_and_the_report_says_so(library):
    library.place, library.BLOCK, library.N_PROGRAMS = before_the_start, 128, 1
    report = audit.check(library.case)
    assert report.verdict == "fault"
    notes = "\n".join(report.notes)
    assert "users_kernels.BLOCK is 128, as in your process. A fresh import gives 64." in notes
    assert "users_kernels.place is the kernel" in notes
    assert "N_PROGRAMS is 1 in your process, and the audit used 132" in notes


def test_a_kernel_whose_file_has_changed_since_its_import_is_refused(library, tmp_path):
    (tmp_path / "users_kernels.py").write_text(LIBRARY.replace("+ SHIFT", "+ SHIFT + 10"))
    with pytest.raises(audit.UsageError, match=r"users_kernels\.place in your process .* reload the module"):
        audit.check(library.case)
