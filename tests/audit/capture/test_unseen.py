"""Work that the case hands to another process."""

import multiprocessing
import os
import subprocess
import sys

import pytest
import torch

from tests.audit.kernels import look


def fork():
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)


def after_a_launch(action):
    def case():
        look[(1,)](torch.zeros(1, device="cuda"))
        action()

    return case


@pytest.mark.parametrize(
    "start",
    [
        lambda: subprocess.run([sys.executable, "-S", "-c", ""], check=True),
        lambda: os.system("uname > /dev/null; true"),
        lambda: os.waitpid(os.posix_spawnp("true", ["true"], {}), 0),
        lambda: multiprocessing.get_context("fork").Process(target=os._exit, args=(0,)).start(),
        fork,
    ],
)
def test_a_new_process_leaves_a_gap_at_its_line(run_case, start):
    (gap,) = run_case(after_a_launch(start), "undecided").gaps
    assert "Another process" in gap.reason
    assert gap.file == __file__


def test_asking_about_the_machine_launches_nothing(run_case):
    run_case(after_a_launch(lambda: (subprocess.check_output(["uname", "-m"]), subprocess.getoutput("uname -m"))))
