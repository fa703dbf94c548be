"""A patch whose target is missing stops the audit."""

import contextlib
import importlib
import sys
import types
from unittest import mock

import pytest

from kernellib.audit import UsageError
from kernellib.audit.capture import patches, recording


@pytest.fixture(autouse=True)
def no_earlier_failures(monkeypatch):
    monkeypatch.setattr(patches, "_failures", [])


def new_run():
    return recording.recorded(recording.Recording(lambda captured: ()))


@pytest.mark.parametrize("name", ["renamed", "compile"])
def test_no_case_runs_after_a_patch_has_missed(name):
    with patches.applying():
        patches.replace(types.ModuleType("library"), name, print)
    with pytest.raises(UsageError, match=f"'library' has no attribute '{name}'"), new_run():
        pytest.fail("the case ran")


def test_a_miss_at_import_stops_the_audit_even_if_the_case_catches_it(tmp_path, monkeypatch):
    (tmp_path / "changed_library.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    patches.after_import("changed_library", lambda module: patches.wrap(module, "launch", print))
    with pytest.raises(UsageError, match="no attribute 'launch'"), new_run(), contextlib.suppress(Exception):
        importlib.import_module("changed_library")
    assert "changed_library" not in sys.modules


def test_a_test_suite_that_stops_its_own_mocks_leaves_the_patches():
    library = types.SimpleNamespace(launch=abs)
    patches.wrap(library, "launch", lambda real, value: real(value) + 1)
    mock.patch.stopall()
    assert library.launch(-1) == 2
