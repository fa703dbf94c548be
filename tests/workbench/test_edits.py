import sys

import pytest
import torch

from kernellib import stepping
from kernellib.ops import gdn, sampling
from kernellib.ops.gdn import _triton_kernel
from kernellib.workbench import EditError, edit
from tests.workbench import kernels


def run(case, **sizes):
    """The result, and the first launch's count of programs."""
    torch.manual_seed(0)
    with stepping.interpreted() as seen:
        return case(**sizes), seen.launches[0][1][0]


@pytest.fixture
def run_cell(tmp_path):
    names = {"__name__": "__main__"}

    def run_cell(source):
        path = tmp_path / f"cell_{len(list(tmp_path.iterdir()))}.py"
        path.write_text(source)
        exec(compile(source, str(path), "exec"), names)
        return names.get("mine")

    return run_cell


def test_a_tile_constant_outranks_a_cached_plan_and_leaves_none_behind():
    programs = [
        run(case, slots=2)[1]
        for case in (kernels.decode, edit(gdn, TILE_ELEMENTS=8192).on(kernels.decode), kernels.decode)
    ]
    assert programs == [
        2 * 128 * 128 // each for each in (_triton_kernel.TILE_ELEMENTS, 8192, _triton_kernel.TILE_ELEMENTS)
    ]


def test_a_constant_reaches_the_constants_and_defaults_that_were_computed_from_it():
    assert run(edit(kernels, BLOCK=16).on(kernels.amplify), n=64)[1] == 8
    assert (kernels.BLOCK, kernels.HALF_BLOCK, kernels.launch.__defaults__) == (64, 32, (32,))


@pytest.mark.parametrize(
    "edits", [edit(kernels, GAIN=6.0), edit(kernels).replace("x * GAIN", "x * GAIN * 3")], ids=["constant", "helper"]
)
def test_tritons_key_for_a_caller_changes_and_comes_back(edits):
    key, text, plain = kernels.amplify_kernel.cache_key, kernels.amplified.src, run(kernels.amplify, n=5)[0]
    with edits.applied():
        assert kernels.amplify_kernel.cache_key != key
        torch.testing.assert_close(run(kernels.amplify, n=5)[0], 3 * plain)
    assert (kernels.amplify_kernel.cache_key, kernels.amplified.src) == (key, text)
    assert torch.equal(run(kernels.amplify, n=5)[0], plain)


def test_an_error_in_the_case_leaves_nothing_changed():
    before = dict(vars(kernels)), kernels.amplified.fn, sys.getprofile()
    with pytest.raises(ZeroDivisionError):
        run(edit(kernels, BLOCK=1).replace("x * GAIN", "x").on(kernels.amplify), n=5)
    assert (dict(vars(kernels)), kernels.amplified.fn, sys.getprofile()) == before


def test_a_module_first_imported_during_an_edit_keeps_none_of_it(tmp_path, monkeypatch):
    (tmp_path / "lazy_package").mkdir()
    (tmp_path / "lazy_package/__init__.py").write_text(
        "TILE = 4\ndef plan():\n    from . import late\n    return late.plan()\n"
    )
    (tmp_path / "lazy_package/late.py").write_text(
        "from . import TILE\nTWICE = 2 * TILE\ndef plan():\n    return TWICE\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    package = __import__("lazy_package")
    assert (edit(package, TILE=5).on(package.plan)(), package.plan()) == (10, 8)


def test_a_cell_as_printed_changes_nothing_and_each_run_of_it_counts(run_cell):
    source = edit(kernels).cell("BLOCK", "amplified", "amplify_kernel")
    plain = run(kernels.amplify, n=64)[0]
    assert run_cell(source).changed == ()
    for factor in (3, 5):
        mine = run_cell(source.replace("x * GAIN", f"x * GAIN * {factor}").replace("BLOCK = 64", "BLOCK = 32"))
        result, programs = run(mine.on(kernels.amplify), n=64)
        torch.testing.assert_close(result, factor * plain)
        assert (mine.changed, programs) == (("BLOCK", "amplified"), 4)


def test_a_cell_may_add_helpers_and_use_the_notebooks_names(run_cell):
    source = edit(kernels).cell("amplified").replace("x * GAIN", "shifted(x) * GAIN")
    added = (
        "@triton.jit\ndef shifted(x):\n    return language.abs(x) + SHIFT\n\n\nSHIFT = tl.constexpr(1)\n\n\n@triton.jit"
    )
    run_cell("import triton.language as language")
    mine = run_cell(source.replace("@triton.jit", added))
    torch.testing.assert_close(run(mine.on(kernels.amplify), n=9)[0], run(kernels.amplify, n=9)[0].abs() + 2)
    assert not {"shifted", "SHIFT", "language"} & vars(kernels).keys()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("def amplified", "def amplifed", "Did you mean amplified"), ("BLOCK = 64", "BLOK = 32", "Did you mean BLOCK")],
)
def test_a_misspelt_name_in_a_cell_is_refused(run_cell, old, new, message):
    with pytest.raises(EditError, match=message):
        run_cell(edit(kernels).cell("BLOCK", "amplified").replace(old, new))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: edit(gdn, TILE_ELEMENT=8), "Did you mean TILE_ELEMENTS"),
        (lambda: edit(kernels).replace("x * GIAN", "x"), r"nowhere .* nearest line is: return x \* GAIN"),
        (lambda: edit(kernels).replace("offsets < n", "True"), "occurs 2 times, in amplify_kernel"),
        (lambda: edit(kernels).replace("x * GAIN", "x * (GAIN"), "was never closed"),
        (lambda: edit(kernels, amplified=3), "is a function"),
        (lambda: edit(kernels.amplified), "takes the module or package"),
    ],
)
def test_bad_edits_are_refused_at_once(make, message):
    with pytest.raises(EditError, match=message):
        make()


@pytest.mark.parametrize(
    "edits",
    [
        edit(kernels, BLOCK=8),
        edit(kernels, GAIN=1.0),
        edit(kernels).replace("x * GAIN", "x"),
        edit(sampling, MIN_BLOCK=64),
    ],
    ids=["launcher's constant", "kernel's constant", "helper", "another family"],
)
def test_an_edit_that_the_case_never_uses_is_an_error(edits):
    with pytest.raises(EditError, match=f"never uses the edit of {edits.changed[0]}"):
        run(edits.on(kernels.softmax), width=8)


def test_edits_show_as_a_diff():
    edits = edit(kernels, BLOCK=8).replace("x = -x", "x = x < 0")
    changed = [line for line in repr(edits).splitlines() if line[0] in "+-"]
    assert changed == ["-BLOCK = 64", "+BLOCK = 8", "-        x = -x", "+        x = x < 0"]
    assert "x &lt; 0" in edits._repr_html_()


def test_the_stepper_records_the_edited_lines():
    edits = edit(kernels).replace("    if NEGATE:", "    probe = x + 1\n    if NEGATE:")
    recording = stepping.record(edits.on(kernels.amplify), n=32)
    assert (recording.value("probe") == recording.value("x") + 1).all()
