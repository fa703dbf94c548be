"""Every back end with the device that it is tested on."""

import pytest

CPU = [pytest.param("reference", "cpu", id="reference"), pytest.param("triton", "cpu", id="interpreted")]
TRITON_GPU = pytest.param("triton", "cuda", id="triton", marks=pytest.mark.gpu)
CUTE_GPU = pytest.param("cute", "cuda", id="cute", marks=pytest.mark.gpu)

every_backend = pytest.mark.parametrize(("backend", "device"), [*CPU, TRITON_GPU, CUTE_GPU])
every_kernel = pytest.mark.parametrize(("backend", "device"), [CPU[1], TRITON_GPU, CUTE_GPU])
gpu_kernels = pytest.mark.parametrize("backend", ["cute", "triton"])
