"""The bugs that the auditor and its peers are measured on, and how to run one in a fresh process."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

CHILD = Path(__file__).with_name("_child.py")
# These fla releases use block pointers, which Triton 3.9 no longer has.
_FOR_FLA = ("triton==3.6.0", "einops==0.8.1")
# The older compiler sign-extends the offset, which then fails at 2^31. The newer one holds out until 2^32.
_FIRST_BAD_SLOT = (
    3971 if any("4.5." in it.version for it in distributions(name="nvidia-cutlass-dsl-libs-base")) else 7943
)


@dataclass(frozen=True)
class Bug:
    name: str
    function: str
    search: str
    first_failing: int
    faulty: str = ""
    fixed: str = ""
    given: tuple[str, ...] = ()
    given_when_fixed: tuple[str, ...] = ()

    @property
    def needs(self) -> tuple[str, ...]:
        return _FOR_FLA if self.faulty.startswith("fla") else ()

    def at(self, factor: int = 1) -> str:
        return f"{self.search.partition('=')[0]}={self.first_failing * factor}"


def _delta_rule(name: str, search: str, first_failing: int, faulty: str, fixed: str, *given: str) -> Bug:
    return Bug(name, "fla_delta_rule", search, first_failing, f"fla-core=={faulty}", f"fla-core=={fixed}", given)


def _gdn(name: str, function: str, search: str, first_failing: int) -> Bug:
    return Bug(name, function, search, first_failing, "flashinfer-python==0.6.11.post3", "flashinfer-python==0.6.12")


BUGS = (
    Bug("Liger SwiGLU", "liger_swiglu", "rows=1..1e6", 149_798, "liger-kernel==0.3.0", "liger-kernel==0.3.1"),
    Bug("Liger RMSNorm", "liger_rms_norm", "rows=1..2e6", 524_289, "liger-kernel==0.6.0", "liger-kernel==0.6.1"),
    Bug("Unsloth SwiGLU", "unsloth_swiglu", "tokens=1..1e6", 149_797, "unsloth==2025.11.3", "unsloth==2025.11.4"),
    Bug("fla block pointer", "fla_scaled_dot", "tokens=64..1e5", 17_477, "fla-core==0.5.0", "fla-core==0.5.1"),
    _delta_rule("fla late cast", "tokens=64..1e6", 262_081, "0.4.0", "0.4.1", "sequences=2", "head_dim=128"),
    _delta_rule("fla loop counter", "tokens=64..1e6", 262_145, "0.4.1", "0.4.2", "sequences=1", "head_dim=128"),
    _delta_rule("fla grid limit", "sequences=1..5000", 2048, "0.5.2", "0.6.0", "tokens=64", "head_dim=64"),
    Bug("fla tail mask", "fla_squared_relu", "tokens=4..1000", 5, "fla-core==0.5.2", "fla-core==0.6.0"),
    _gdn("FlashInfer GDN", "flashinfer_gdn", "slot=0..8191", _FIRST_BAD_SLOT),
    _gdn("FlashInfer GDN, any slot", "flashinfer_gdn_any_slot", "slots=1..8192", _FIRST_BAD_SLOT + 1),
    Bug("custom op", "custom_op", "rows=1..1e6", 262_145, given_when_fixed=("wide=1",)),
)


def install(folder: Path, *releases: str, dependencies: bool = False) -> list[Path]:
    """Unpack each release into its own part of `folder`, unless it is there."""
    targets = {release: folder / release.replace("==", "-") for release in releases if release}
    for release, target in targets.items():
        if not target.exists():
            options = ["-qq", "--target", str(target), *([] if dependencies else ["--no-deps"])]
            subprocess.run([sys.executable, "-m", "pip", "install", *options, release], check=True)
    return list(targets.values())


def search_path(paths: list[Path]) -> str:
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get("PYTHONPATH")]))


def timed(
    command: Sequence[str | Path], paths: list[Path], **variables: str
) -> tuple[subprocess.CompletedProcess[str], float]:
    environment, start = os.environ | variables | {"PYTHONPATH": search_path(paths)}, time.monotonic()
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    return done, round(time.monotonic() - start, 1)
