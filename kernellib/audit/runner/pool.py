"""The caller's warm parents. Each serves one audit at a time, so audits from several threads have one each."""

import atexit
import contextlib
import json
import os
import pickle
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from kernellib.audit.capture import inputs
from kernellib.audit.model.devices import Device
from kernellib.audit.runner import parent

# At its default threshold of 700, the collector walks torch's million objects again and again.
_START = (
    "import gc, json, sys; gc.set_threshold(100_000); sys.path[:] = json.loads(sys.argv[1]); "
    "import pickle; from kernellib.audit.runner import parent; parent.main(*pickle.loads(bytes.fromhex(sys.argv[2])))"
)
# pytest changes this for every test. Any other variable may have been read during an import, even by native code.
_SET_FOR_EACH_AUDIT = ("PYTEST_CURRENT_TEST",)
# Each holds about 600 MiB.
_MOST_IDLE = 3


@dataclass(frozen=True)
class _Setting:
    """What a parent cannot take on once it has started."""

    # A process that the caller has forked inherits the list of parents, but they are not its own.
    caller: int
    rights: list[bytes]
    environment: dict[str, str]
    device: Device
    # The record of inputs names each place where an import looked, so it holds for one search path only.
    recorded_path: list[str] | None


class Parent:
    def __init__(self, setting: _Setting) -> None:
        self.setting, self._has_started = setting, False
        self.folder = Path(tempfile.mkdtemp(prefix="kernellib-audit-")).absolute()
        (self.folder / parent.CACHE).mkdir()
        if setting.recorded_path is not None:
            (self.folder / inputs.LOG).touch()
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # The caller may have set a default timeout for sockets.
            self._control.setblocking(True)
            theirs.setblocking(True)
            arguments = pickle.dumps((theirs.fileno(), setting.device, time.time_ns(), parent.IDLE_SECONDS)).hex()
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, json.dumps(_search_path()), arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=setting.environment | {"TRITON_CACHE_DIR": str(self.folder / parent.CACHE)},
                start_new_session=True,
            )
        assert self._process.stdout is not None
        self._output, self.printed = self._process.stdout, self._process.stdout.fileno()
        os.set_blocking(self.printed, False)

    def exit_status(self) -> int:
        """Of a worker whose connection has closed, as `subprocess` gives it."""
        file = self.folder / parent.EXIT_STATUS
        return int(file.read_text()) if file.exists() else self._process.wait()

    def cpu_seconds(self) -> float:
        """The time that this process and its finished workers have used."""
        fields = Path(f"/proc/{self._process.pid}/stat").read_bytes().rpartition(b")")[2].split()
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")

    def begin(self, connection: Connection) -> bool:
        """Asks for a worker on this connection. False if the parent has expired or is out of date."""
        message = pickle.dumps((_search_path(), {name: os.environ.get(name) for name in _SET_FOR_EACH_AUDIT}))
        working_folder = os.open(".", os.O_PATH)
        try:
            socket.send_fds(self._control, [message], [connection.fileno(), working_folder])
            # A new parent is not waited for here, so that the audit's time limit covers its start.
            return not self._has_started or self._answers(parent.STARTED)
        except ConnectionError:
            return False
        finally:
            os.close(working_folder)

    def end(self) -> bool:
        """Ends the worker and all that it started. True if the parent can serve again."""
        with contextlib.suppress(ConnectionError):
            if not self._has_started:
                poll = select.poll()
                poll.register(self._control, select.POLLIN)
                self._has_started = bool(poll.poll(0)) and self._answers(parent.STARTED)
            if self._has_started:
                self._control.send(parent.END)
                has_ended = self._answers(parent.ENDED)
                # What this worker printed last must not pass for the next one's.
                self._output.read()
                return has_ended
        return False

    def close(self) -> None:
        if self.setting.caller != os.getpid():
            return
        with self._control, self._output:
            self._process.terminate()
            self._process.wait()
        # These find something only if the parent was killed before it could clean up.
        if self.folder.exists():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            shutil.rmtree(self.folder, ignore_errors=True)

    def _answers(self, expected: bytes) -> bool:
        return self._control.recv(len(expected)) == expected


# The most recently used is last.
_idle: list[Parent] = []


@contextlib.contextmanager
def forked_worker(
    connection: Connection, environment: dict[str, str], device: Device, record_inputs: bool
) -> Iterator[Parent]:
    """A new worker holds the other end of `connection` until the block ends. Yields its parent."""
    setting = _Setting(
        os.getpid(),
        re.findall(rb"^(?:Umask|Uid|Gid|Groups):.*", Path("/proc/self/status").read_bytes(), re.MULTILINE),
        {name: value for name, value in environment.items() if name not in _SET_FOR_EACH_AUDIT},
        device,
        [str(Path(entry).absolute()) for entry in _search_path()] if record_inputs else None,
    )
    chosen = next((each for each in _idle[::-1] if each.setting == setting and _take(each)), None)
    is_reusable = False
    try:
        if chosen is None or not chosen.begin(connection):
            if chosen is not None:
                chosen.close()
            chosen = Parent(setting)
            # If it dies on starting, the worker's first run says why.
            chosen.begin(connection)
        connection.close()
        try:
            yield chosen
        finally:
            is_reusable = setting.caller == os.getpid() and chosen.end()
    finally:
        if chosen is not None and is_reusable:
            _idle.append(chosen)
            _close(_idle[:-_MOST_IDLE])
        elif chosen is not None:
            chosen.close()


def cpu_seconds() -> float:
    """The time that this process and its finished audits have used."""
    return sum(os.times()[:4]) + sum(each.cpu_seconds() for each in _idle[:] if each.setting.caller == os.getpid())


@atexit.register
def end_idle_processes() -> None:
    """The system adds the CPU time and memory of audits to the figures of the caller's children only after this."""
    _close(_idle[:])


def _close(parents: list[Parent]) -> None:
    for each in filter(_take, parents):
        each.close()


def _take(idle: Parent) -> bool:
    """False if another thread was first. Removal is atomic, and a lock could be held at the time of a fork."""
    try:
        _idle.remove(idle)
    except ValueError:
        return False
    return True


def _search_path() -> list[str]:
    return list(map(str, sys.path))
