"""Makes the warm parent end its worker and all the worker's descendants when the caller is gone.

A thread in the worker cannot do that, since the case may hold the GIL. Nor can a parent-death signal from the caller:
Linux sends it when the starting thread ends, and never to the worker's children.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import traceback
from collections.abc import Iterator
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_SECONDS = 0.2
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def cleaning_up(folder: Path) -> Iterator[None]:
    """This process exits when the block ends, on a signal, or once the caller is gone. It leaves nothing behind."""
    parent, caller = os.getpid(), os.getppid()

    def leave(status: int) -> None:
        try:
            if os.getpid() == parent:
                signal.pthread_sigmask(signal.SIG_BLOCK, (*_ENDING_SIGNALS, signal.SIGALRM))
                end_descendants()
                shutil.rmtree(folder, ignore_errors=True)
        finally:
            os._exit(status)

    # Orphans now become this process's children, even those that have started a session of their own.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda number, frame: leave(128 + number))
    # A closed socket is not enough, since a process that the caller has forked holds it open too. A timer also works
    # during an import, and a worker does not inherit it.
    signal.signal(signal.SIGALRM, lambda number, frame: None if os.getppid() == caller else leave(0))
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, _POLL_SECONDS, _POLL_SECONDS)
    # The signal mask is inherited from whichever thread started this process.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*_ENDING_SIGNALS, signal.SIGALRM))
    try:
        yield
        leave(0)
    except BaseException:
        traceback.print_exc()
    finally:
        leave(1)


def become_worker() -> None:
    """Runs just after the fork."""
    # The parent forks from its main thread, so here the signal means that the parent was killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    for number in (*_ENDING_SIGNALS, signal.SIGALRM):
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def reap() -> dict[int, int]:
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = ended[1]
    return statuses


def end_descendants() -> None:
    """Each round orphans the next generation."""
    while killed := [child for child in _children() if _kill(child)]:
        for child in killed:
            os.waitpid(child, 0)


def _kill(pid: int) -> bool:
    """False for a child that has become another user's, as under sudo."""
    try:
        os.kill(pid, signal.SIGKILL)
    except PermissionError:
        return False
    return True


def _children() -> list[int]:
    children = []
    for process in Path("/proc").iterdir():
        # A process may end while it is read.
        with contextlib.suppress(OSError):
            # The parent is the second field after the name, which may itself hold spaces and brackets.
            if (
                process.name.isdigit()
                and int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid()
            ):
                children.append(int(process.name))
    return children
