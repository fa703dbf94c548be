"""The caller's handle on the process in which a case runs.

Libraries remember the device and their compiled kernels, so the stand-ins must stay out of any process that may launch
for real. multiprocessing is no use here: it would import the caller's script a second time.
"""

import codecs
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe, wait

from kernellib.audit.cases import Case
from kernellib.audit.devices import Device
from kernellib.audit.errors import UsageError
from kernellib.audit.findings import Gap
from kernellib.audit.runs import OUT_OF_TIME, Audited, Ending, Request, Run

# At its default threshold of 700, the collector walks torch's million objects again and again.
_START = (
    "import gc, json, sys; gc.set_threshold(100_000); sys.path[:] = json.loads(sys.argv[1]); "
    "from kernellib.audit.serving import serve; serve()"
)
_INSIDE = "KERNELLIB_AUDIT_WORKER"
# These would stop Triton from compiling, from naming lines, or from keeping to its private cache. A dump would
# disassemble machine code, and none is made.
_UNSET = (
    "TRITON_INTERPRET",
    "TRITON_DISABLE_LINE_INFO",
    "TRITON_CACHE_MANAGER",
    "TRITON_OVERRIDE_ARCH",
    "USE_IR_LOC",
    "TRITON_KERNEL_DUMP",
)
_LAST_WORDS = 2000
_POLL_SECONDS = 0.2

Output = Callable[[str], object]


class StoppedError(Exception):
    """Another thread set the worker's `stop`. Ctrl-C reaches the main thread alone."""


def environment_for_capture(cache: str) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET}
    return environment | {"TRITON_CACHE_DIR": cache, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


@contextlib.contextmanager
def start_worker(
    case: Case, device: Device, all_configs: bool, stop: threading.Event | None = None
) -> Iterator["Worker"]:
    if _INSIDE in os.environ:
        raise UsageError(
            "The code under audit starts an audit itself. Keep the call to kernellib.audit out of the case."
        )
    ours, theirs = Pipe()
    with tempfile.TemporaryDirectory(prefix="kernellib-audit-", ignore_cleanup_errors=True) as cache, ours:
        environment = environment_for_capture(cache) | {_INSIDE: "1"}
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, json.dumps(list(map(str, sys.path))), str(theirs.fileno())],
                # Never written. When it closes, the worker knows that its caller is gone.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        with process:
            try:
                # If the worker dies on starting, its first run says why.
                with contextlib.suppress(ConnectionError):
                    ours.send((case, device, all_configs))
                yield Worker(process, ours, stop or threading.Event())
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


class Worker:
    def __init__(self, process: subprocess.Popen[bytes], connection: Connection, stop: threading.Event) -> None:
        assert process.stdout is not None
        self._process, self._connection, self._printed = process, connection, process.stdout.fileno()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stop, self._last_words = stop, ""
        os.set_blocking(self._printed, False)

    def run(self, request: Request, output: Output | None) -> Run:
        """Run the case once. What it prints goes to `output`."""
        launches: list[Audited] = []
        ending = None
        try:
            self._connection.send(request)
            while ending is None and (remaining := request.deadline - time.monotonic()) > 0:
                if self._stop.is_set():
                    raise StoppedError
                ready = wait([self._connection, self._printed], min(remaining, _POLL_SECONDS))
                self._relay(output)
                message = self._connection.recv() if self._connection in ready else None
                if isinstance(message, UsageError):
                    raise message
                if isinstance(message, Audited):
                    launches.append(message)
                elif isinstance(message, Ending):
                    ending = message
        except (EOFError, ConnectionError):
            self._relay(output)
            ending = Ending(error=self._obituary(), final=True)
        return Run(request.sizes, tuple(launches), ending or Ending((Gap("", "", 0, OUT_OF_TIME),), final=True))

    def _relay(self, output: Output | None) -> None:
        with contextlib.suppress(BlockingIOError):
            text = self._decoder.decode(os.read(self._printed, 2**20))
            self._last_words = (self._last_words + text)[-_LAST_WORDS:]
            if output is not None and text:
                output(text)

    def _obituary(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status = self._process.returncode or 0
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        return f"The process that runs the case {how}.\n{self._last_words}".strip()
