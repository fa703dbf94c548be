"""Keeps compiled Triton kernels on disk, from one audit to the next.

Triton's own key is not enough for that. It omits the kernel's file, and constants that the kernel reads from a closure
or as an attribute of a module. So the front end runs every time, and its output, with line numbers, takes the place
of the source in the key. An argument that leaves no trace there, such as an autotuner's key, then costs no compilation.
"""

import contextlib
import functools
import gzip
import json
import threading
import uuid
import zlib
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton._C.libtriton import ir, llvm, nvidia, passes
from triton.backends.nvidia import compiler as nvidia_compiler
from triton.compiler import compiler
from triton.runtime.cache import FileCacheManager

from kernellib._files import cache_folder
from kernellib.audit.capture import patches
from kernellib.audit.capture.compilers import triton_driver
from kernellib.audit.capture.inputs import COMPILED_KERNEL

_MOST_BYTES = 2**29
_BACK_END = (
    *(nvidia_compiler, nvidia_compiler.CUDABackend, llvm, nvidia, nvidia.passes.ttgpuir, nvidia.passes.ttnvgpuir),
    *(passes.common, passes.convert, passes.ttir, passes.ttgpuir),
)


def install() -> None:
    """Comes after the driver's patches, since any later change to the back end is the case's own."""
    real_key, latest, unpatched, version = compiler.get_cache_key, threading.local(), _back_end(), _version()
    # Triton would read its whole library, which takes half a second.
    patches.replace(triton.runtime.cache, "triton_key", lambda: version)

    def key(source: Any, backend: Any, options: Any, env_vars: dict[str, str]) -> str:
        def usual(described: Any) -> str:
            return f"{real_key(described, backend, options, env_vars=env_vars)} {triton_driver.LLVM_FLAGS}"

        is_overridden = triton.knobs.compilation.override or getattr(options, "ir_override", None)
        if is_overridden or triton.knobs.runtime.add_stages_inspection_hook or _back_end() != unpatched:
            # The result depends on a file or a function that no key can describe.
            return f"{usual(source)} {uuid.uuid4()}"
        if not isinstance(source, compiler.ASTSource):
            return usual(source)
        latest.context = context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions, modules = backend.get_codegen_implementation(options), backend.get_module_map()
        latest.module = type(source).make_ir(source, backend.target, options, functions, modules, context)
        # If the kernel is not in the cache, Triton goes on from here, and does not run the front end again.
        source.make_ir = lambda *arguments: latest.module
        return f"{usual(SimpleNamespace(hash=lambda: source.language))} {source.name} {latest.module}"

    patches.replace(compiler, "get_cache_key", key)
    patches.replace(compiler, "get_cache_manager", _Cache)


class _Cache(FileCacheManager):
    """Triton works in the audit's temporary folder, and a copy of each kernel's files is kept in one archive.

    The archive's checksum exposes one that is half written, so no lock and no temporary file are needed. Where the
    user's cache cannot be read or written, kernels are compiled again.
    """

    def __init__(self, key: str) -> None:
        """The files get no folder of their own, since removing a folder can take as long as loading a kernel."""
        self.key, self.cache_dir = key, triton.knobs.cache.dir
        Path(self.cache_dir).mkdir(parents=True, exist_ok=True)

    def _make_path(self, filename: str) -> str:
        return f"{self.cache_dir}/{self.key}.{filename}"

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        # Two threads may compile the same kernel, and neither must read a file that the other has half written.
        draft = Path(self.cache_dir, f"draft-{uuid.uuid4()}")
        draft.write_bytes(data if isinstance(data, bytes) else str(data).encode())
        return str(draft.replace(self._make_path(filename)))

    def get_group(self, filename: str) -> dict[str, str] | None:
        with contextlib.suppress(OSError, RuntimeError, EOFError, ValueError, zlib.error):
            files = json.loads(gzip.decompress(self._archive().read_bytes()))
            self._archive().touch()
            return {name: self.put(text, name) for name, text in files.items()}
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        files = {name: Path(path).read_text() for name, path in group.items()}
        with contextlib.suppress(OSError, RuntimeError):
            _make_room(self._archive().parent)
            self._archive().write_bytes(gzip.compress(json.dumps(files).encode(), compresslevel=3))

    def _archive(self) -> Path:
        return cache_folder("kernels") / f"{self.key}{COMPILED_KERNEL}"


@functools.cache
def _make_room(folder: Path) -> None:
    """Once in each audit that compiles, removes the kernels that have gone unused for longest."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    total = 0
    # Another audit may be removing them too.
    with contextlib.suppress(FileNotFoundError):
        states = {file: file.stat() for file in folder.glob(f"*{COMPILED_KERNEL}")}
        for file in sorted(states, key=lambda file: -states[file].st_mtime):
            if (total := total + states[file].st_size) > _MOST_BYTES:
                file.unlink()


def _back_end() -> list[dict[str, Any]]:
    # Python adds names such as `__warningregistry__` by itself.
    return [{name: it for name, it in vars(part).items() if not name.startswith("__")} for part in _BACK_END]


def _version() -> str:
    """Changes when Triton is installed again or edited, or when the auditor's patches to it change."""
    home = Path(triton.__file__).parent
    files = sorted([*home.glob("_C/*.so"), *home.glob("compiler/*.py"), *home.glob("backends/nvidia/*.py")])
    states = [(file.name, file.stat().st_ctime_ns, file.stat().st_size) for file in files]
    return f"{triton.__version__} {states} {zlib.crc32(Path(triton_driver.__file__).read_bytes())}"
