"""The caller's handle on the process in which a case runs.

Libraries remember the device and their compiled kernels, so the stand-ins must stay out of any process that may launch
for real. multiprocessing is no use here: it would import the caller's script a second time.
"""

import codecs
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe, wait

from kernellib.audit.capture import inputs
from kernellib.audit.model.devices import Device
from kernellib.audit.model.errors import UsageError
from kernellib.audit.model.findings import Gap
from kernellib.audit.model.ranges.proofs import PartProof, PartRequest
from kernellib.audit.model.runs import OUT_OF_TIME, Audited, Ending, Request, Run
from kernellib.audit.runner import pool
from kernellib.audit.runner.cases import Case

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
    # A pool of threads would not survive the fork of a worker.
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return environment | threads | {"TRITON_CACHE_DIR": cache, "CUDA_VISIBLE_DEVICES": ""}


@contextlib.contextmanager
def start_worker(
    case: Case, device: Device, all_configs: bool, stop: threading.Event | None = None, record_inputs: bool = False
) -> Iterator["Worker"]:
    if _INSIDE in os.environ:
        raise UsageError(
            "The code under audit starts an audit itself. Keep the call to kernellib.audit out of the case."
        )
    ours, theirs = Pipe()
    # Each parent names its own cache.
    environment = environment_for_capture(cache="") | {_INSIDE: "1"}
    with ours, theirs, pool.forked_worker(theirs, environment, device, record_inputs) as parent:
        # If the worker dies on starting, its first run says why.
        with contextlib.suppress(ConnectionError):
            ours.send((case, all_configs))
        yield Worker(parent, ours, stop or threading.Event())


class Worker:
    def __init__(self, parent: pool.Parent, connection: Connection, stop: threading.Event) -> None:
        self._parent, self._connection, self._printed = parent, connection, parent.printed
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stop, self._last_words = stop, ""

    def run(self, request: Request, output: Output | None) -> Run:
        """Run the case once. What it prints goes to `output`."""
        launches: list[Audited] = []
        ending = None
        # If the worker has died, the next message says why.
        with contextlib.suppress(ConnectionError):
            self._connection.send(request)
        while ending is None and (remaining := request.deadline - time.monotonic()) > 0:
            if self._stop.is_set():
                raise StoppedError
            ready = wait([self._connection, self._printed], min(remaining, _POLL_SECONDS))
            self._relay(output)
            message = self._receive(output) if self._connection in ready else None
            if isinstance(message, UsageError):
                raise message
            if isinstance(message, Audited):
                launches.append(message)
            elif isinstance(message, Ending):
                ending = message
        return Run(request.sizes, tuple(launches), ending or Ending((Gap("", "", 0, OUT_OF_TIME),), final=True))

    def prove_part(self, request: PartRequest) -> PartProof:
        """The worker answers by the deadline, whatever becomes of the process in which it makes the proof."""
        with contextlib.suppress(EOFError, ConnectionError):
            self._connection.send(request)
            while not self._connection.poll(_POLL_SECONDS):
                if self._stop.is_set():
                    raise StoppedError
            return self._connection.recv()
        return PartProof(gap=Gap("", "", 0, "the process that runs the case has ended"))

    def inputs(self) -> inputs.Inputs:
        """What the worker has read so far, if it was started with `record_inputs`."""
        return inputs.read_log(self._parent.folder)

    def _receive(self, output: Output | None) -> object:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self._relay(output)
            return Ending(error=self._obituary(), final=True)

    def _relay(self, output: Output | None) -> None:
        with contextlib.suppress(BlockingIOError):
            text = self._decoder.decode(os.read(self._printed, 2**20))
            self._last_words = (self._last_words + text)[-_LAST_WORDS:]
            if output is not None and text:
                output(text)

    def _obituary(self) -> str:
        status = self._parent.exit_status()
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
        return f"The process that runs the case {how}.\n{self._last_words}".strip()
