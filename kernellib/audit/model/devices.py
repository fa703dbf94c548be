"""The cards that a case can be told it is running on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]
    n_multiprocessors: int
    # The most that one block may ask for.
    shared_memory_bytes: int
    memory_gib: int
    l2_cache_mib: int
    # The most multiprocessors in one GPC. The blocks of a cluster run on one GPC.
    gpc_size: int

    def max_active_clusters(self, cluster_size: int) -> int:
        """With one block on each multiprocessor and full GPCs. Cards of one model differ in this, from a size of 3."""
        n_full, rest = divmod(self.n_multiprocessors, self.gpc_size)
        return n_full * (self.gpc_size // cluster_size) + rest // cluster_size


DEVICES = {
    "sm_80": Device("NVIDIA A100", (8, 0), 108, 166_912, 80, 40, 16),
    "sm_86": Device("NVIDIA A10", (8, 6), 72, 101_376, 24, 6, 12),
    "sm_89": Device("NVIDIA L40S", (8, 9), 142, 101_376, 48, 96, 12),
    "sm_90": Device("NVIDIA H200", (9, 0), 132, 232_448, 140, 50, 18),
    "sm_100": Device("NVIDIA B200", (10, 0), 148, 232_448, 180, 126, 20),
    "sm_120": Device("NVIDIA GeForce RTX 5090", (12, 0), 170, 101_376, 32, 96, 16),
}
