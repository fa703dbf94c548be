"""A launch counts even if it comes after the case has returned."""

import atexit
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch

from kernellib import audit
from tests.audit.kernels import gathered

POOL = ThreadPoolExecutor(1)


def late_fault(*ignored):
    time.sleep(0.1)
    gathered(torch.tensor([9], device="cuda"), 9)


def good_launch():
    gathered(torch.tensor([8], device="cuda"), 9)


def daemon_timer():
    timer = threading.Timer(0.1, late_fault)
    timer.daemon = True
    timer.start()


STARTS = {
    "task": lambda: POOL.submit(late_fault),
    "callback": lambda: POOL.submit(time.sleep, 0.1).add_done_callback(late_fault),
    "task of a thread": lambda: threading.Timer(0.1, lambda: POOL.submit(late_fault)).start(),
    "thread named as a pool": lambda: threading.Thread(target=late_fault, name="ThreadPoolExecutor-7").start(),
    "daemon": lambda: threading.Thread(target=late_fault, daemon=True).start(),
    "exit handler": lambda: atexit.register(late_fault),
    "daemon timer": daemon_timer,
    "pool of daemons": lambda: globals().setdefault("DAEMONS", ThreadPool(1)).apply_async(late_fault),
}


def leave_running(start):
    good_launch()
    STARTS[start]()


def cancel_a_task():
    good_launch()
    cancelled = threading.Event()
    POOL.submit(cancelled.wait)
    POOL.submit(late_fault).cancel()
    cancelled.set()


@pytest.mark.parametrize("start", STARTS)
def test_a_late_launch_is_audited(run_case, start):
    run_case(lambda: leave_running(start), "fault")


def test_an_idle_pool_and_a_cancelled_task_are_not_waited_for(run_case):
    run_case(cancel_a_task)


def test_an_exit_handler_that_was_withdrawn_is_not_called(run_case):
    run_case(lambda: (good_launch(), atexit.unregister(atexit.register(late_fault))))


def test_a_daemon_that_goes_on_is_undecided():
    report = audit.check(lambda: (good_launch(), threading.Thread(target=lambda: time.sleep(600), daemon=True).start()))
    assert report.verdict == "undecided"
    assert "daemon thread" in report.gaps[0].reason
