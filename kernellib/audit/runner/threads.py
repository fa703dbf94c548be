"""Waits for the threads that a case leaves running, since they may still launch kernels."""

import concurrent.futures.thread as thread_pools
import multiprocessing.pool
import sys
import threading
import time
import traceback
import weakref
from typing import Any

from kernellib.audit.capture import frames, patches, recording
from kernellib.audit.model.records import SourceLine

_POLL_SECONDS = 0.01
# A daemon thread may never end, so it is waited for only once, and only this long.
_DAEMON_SECONDS = 2.0

# The tasks that were submitted to a pool, until they and their callbacks have run.
_tasks: set[Any] = set()
# multiprocessing's pools of threads, which list their unfinished tasks themselves.
_pools: weakref.WeakSet[Any] = weakref.WeakSet()
_daemon_deadlines: dict[threading.Thread, float] = {}


def track_tasks() -> None:
    class Task(thread_pools._WorkItem):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            _tasks.add(self)

        def run(self, *arguments: Any) -> None:
            try:
                super().run(*arguments)
            finally:
                _tasks.discard(self)

    class ThreadPool(multiprocessing.pool.ThreadPool):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options)
            _pools.add(self)

    patches.replace(multiprocessing.pool, "ThreadPool", ThreadPool)
    patches.replace(thread_pools, "_WorkItem", Task)


def wait_for_the_rest() -> None:
    """A daemon thread that is still in the user's code after that leaves the run unproved."""
    # One thread may start another, or submit a task, just before it ends. Hence the second look.
    while _is_busy() or _is_busy():
        time.sleep(_POLL_SECONDS)
    for line in _busy_daemons().values():
        reason = "A daemon thread is still running here when the case ends, and it may launch kernels later."
        recording.current().gap(reason, line, covered="the launches before the case ended")


def _is_busy() -> bool:
    # A pool's threads end only with the interpreter, so its tasks are watched instead.
    threads = set(threading.enumerate()) - {threading.current_thread(), *thread_pools._threads_queues}
    now = time.monotonic()
    return (
        any(not thread.daemon for thread in threads)
        or any(not task.future.cancelled() for task in _tasks.copy())
        or any(pool._cache and pool._state != multiprocessing.pool.TERMINATE for pool in list(_pools))
        or any(now < _daemon_deadlines.setdefault(thread, now + _DAEMON_SECONDS) for thread in _busy_daemons())
    )


def _busy_daemons() -> dict[threading.Thread, SourceLine]:
    """Libraries keep daemon threads for logs and progress bars. Only those with the user's code to run count."""
    innermost, busy = sys._current_frames(), {}
    for thread in threading.enumerate():
        if thread.daemon and thread.ident in innermost:
            stack = traceback.walk_stack(innermost[thread.ident])
            lines = [SourceLine(frame.f_code.co_filename, number) for frame, number in stack]
            # A timer has not called its function yet, and a new thread may not have reached its target.
            if code := getattr(vars(thread).get("function") or vars(thread).get("_target"), "__code__", None):
                lines.append(SourceLine(code.co_filename, code.co_firstlineno))
            if own := [line for line in lines if not frames.is_installed(line.file)]:
                busy[thread] = own[0]
    return busy
