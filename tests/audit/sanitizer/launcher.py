"""The process that compute-sanitizer watches. It calls the driver itself, since torch takes long to start there.

Its argument is a JSON file with a list of runs. Each run has buffers of its own, of which all but the first are zeroed.
"""

import ctypes
import json
import signal
import sys
from pathlib import Path

FINISHED = "a run has finished"
# A barrier that only some threads reach can hang the kernel. The alarm then ends the process.
RUN_SECONDS = 8


def main(runs):
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        if status := getattr(driver, name)(*arguments):
            sys.exit(f"{name} gave {status}")

    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    for run in runs:
        signal.alarm(RUN_SECONDS)
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        call("cuModuleLoadData", ctypes.byref(module), run["ptx"].encode())
        buffers = [ctypes.c_uint64() for _ in run["floats"]]
        for buffer, floats in zip(buffers, run["floats"], strict=True):
            call("cuMemAlloc_v2", ctypes.byref(buffer), ctypes.c_size_t(4 * floats))
            if buffer is not buffers[0]:
                call("cuMemsetD32_v2", buffer, 0, ctypes.c_size_t(floats))
        values = [*buffers, *map(ctypes.c_int32, run["integers"])]
        parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        for name in run["kernels"]:
            call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
            shape = (run["blocks"], 1, 1, run["threads"], 1, 1, run["shared_bytes"])
            call("cuLaunchKernel", function, *shape, None, parameters, None)
            call("cuCtxSynchronize")
        print(FINISHED, flush=True)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
