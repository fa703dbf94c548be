"""The process in which a notebook runs."""

import contextlib
import os
import signal
import subprocess
import threading
from typing import IO, Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from kernellib.publish._scratch import Scratch


def kernel_manager(private: Scratch, log: IO[str], threads: int | None, stop: threading.Event | None) -> type:
    """For nbclient, which takes a class. It starts this very Python, whatever kernels the user has registered."""
    share = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    # A notebook that is killed cannot remove its own temporary files, so they go where ours do.
    environment = share | dict(os.environ) | {"TMPDIR": str(private.folder)}

    class Manager(AsyncKernelManager):
        provisioner: Any

        def __init__(self, **options: Any) -> None:
            # Sockets in a private folder: nobody else can listen, and parallel runs cannot race for a port.
            specs = KernelSpecManager(kernel_dirs=[])
            super().__init__(**options, transport="ipc", ip=str(private.folder / "kernel"), kernel_spec_manager=specs)
            self.connection_file = str(private.folder / "kernel.json")

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]  # Typed as its sync twin.
            await super().start_kernel(**options, env=environment, stdout=log, stderr=log)
            private.kill_at_end(self.provisioner.process.pid)
            if stop:
                threading.Thread(target=_kill_on, args=(stop, self.provisioner.process), daemon=True).start()

    return Manager


def _kill_on(stop: threading.Event, process: subprocess.Popen[bytes]) -> None:
    """A kernel leads a session of its own, so the terminal's Ctrl-C does not reach it."""
    stop.wait()
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
