"""The warm parent. It imports torch, Triton and the auditor once, and forks a new worker for each audit in turn.

It never runs a case and never compiles, so no audit can change it, and it has a single thread.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import pickle
import select
import shutil
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType

from kernellib.audit.capture import inputs, patches
from kernellib.audit.capture.card import attributes
from kernellib.audit.model.devices import Device
from kernellib.audit.runner import guard
from kernellib.audit.runner.freshness import LoadedModules, keep_no_bytecode_of_new_files

# The caller sends an audit and then END. The parent answers STARTED and then ENDED, or exits if it is out of date.
STARTED, END, ENDED = b"started", b"end", b"ended"
# These are in the parent's folder, and are removed after each audit.
CACHE, EXIT_STATUS = "cache", "exit-status"
IDLE_SECONDS = 600
_LONGEST_MESSAGE = 2**18
_POLL_SECONDS = 0.1
# Once a worker has imported one of these, the parent does too. CuTe DSL is not among them, because it reads variables
# as it is imported, and a case may set them first.
_SLOW_IMPORTS = ("torch.fx.experimental.symbolic_shapes", "torch._dynamo", "z3")


def main(descriptor: int, device: Device, started_ns: int, idle_seconds: float) -> None:
    folder = Path(os.environ["TRITON_CACHE_DIR"]).parent
    with guard.cleaning_up(folder):
        faulthandler.enable()
        keep_no_bytecode_of_new_files()
        inputs.record(folder)
        attributes.answer_for_the_runtime(device, folder)
        # These import torch, and both the record of inputs and those answers must come before that.
        from kernellib.audit.capture import mocks
        from kernellib.audit.runner import worker

        with mocks.installed(device, folder / CACHE):
            parent = _Parent(socket.socket(fileno=descriptor), folder, started_ns)
            if (connection := parent.fork_workers(idle_seconds)) is not None:
                worker.serve(connection)


class _Parent:
    def __init__(self, control: socket.socket, folder: Path, started_ns: int) -> None:
        self._control, self._folder, self._started_ns = control, folder, started_ns
        self._cache_folders = [Path(path) for path, _, _ in os.walk(folder / CACHE)]
        self._loaded: LoadedModules | None = None
        for name in _SLOW_IMPORTS:
            patches.after_import(name, self._note_import)

    def fork_workers(self, idle_seconds: float) -> Connection | None:
        """Returns in each worker with its connection, and in the parent with None once its work is over."""
        while select.select([self._control], [], [], idle_seconds)[0] and (connection := self._accept()):
            log = self._folder / inputs.LOG
            logged = log.stat().st_size if log.exists() else None
            # Otherwise a collection in the worker would write to, and so copy, every page of objects.
            gc.freeze()
            self._control.send(STARTED)
            if not (worker := os.fork()):
                guard.become_worker()
                self._control.close()
                return connection
            if not self._watch(worker, connection):
                break
            shutil.rmtree(self._folder / CACHE, ignore_errors=True)
            (self._folder / EXIT_STATUS).unlink(missing_ok=True)
            if logged is not None:
                os.truncate(log, logged)
            self._control.send(ENDED)
            self._prepare_for_the_next()
        return None

    def _accept(self) -> Connection | None:
        """Takes on the caller's folder, search path and variables. None if the caller needs a new parent."""
        message, descriptors, _, _ = socket.recv_fds(self._control, _LONGEST_MESSAGE, 2)
        if not message:
            return None
        connection, working_folder = descriptors
        os.set_inheritable(connection, False)
        os.fchdir(working_folder)
        os.close(working_folder)
        sys.path[:], variables = pickle.loads(message)
        importlib.invalidate_caches()
        for name, value in variables.items():
            if value is not None:
                os.environ[name] = value
            else:
                # `pop` would read the variable, and so make it one of the recorded inputs.
                with contextlib.suppress(KeyError):
                    del os.environ[name]
        if self._loaded is not None:
            if not self._loaded.are_current():
                return None
            for path in self._cache_folders:
                # Importing the compiler makes its own folder there.
                path.mkdir(exist_ok=True)
        return Connection(connection)

    def _watch(self, worker: int, connection: Connection) -> bool:
        """Waits for the audit to end, and kills all that it started. False if the caller is gone."""
        with connection:
            while not select.select([self._control], [], [], _POLL_SECONDS)[0]:
                if (status := guard.reap().get(worker)) is not None:
                    guard.end_descendants()
                    (self._folder / EXIT_STATUS).write_text(str(os.waitstatus_to_exitcode(status)))
                    # Only now does the caller see the connection close.
                    connection.close()
            guard.end_descendants()
        return self._control.recv(len(END)) == END

    def _note_import(self, module: ModuleType) -> None:
        (self._folder / module.__name__).touch()

    def _prepare_for_the_next(self) -> None:
        """The caller does not wait for this, so a single audit pays nothing for it."""
        wanted = [name for name in _SLOW_IMPORTS if name not in sys.modules and (self._folder / name).exists()]
        for name in wanted:
            importlib.import_module(name)
        if wanted or self._loaded is None:
            self._loaded = LoadedModules(self._started_ns, self._loaded)
        # An idle process must not keep the caller's disk from being unmounted.
        os.chdir("/")
