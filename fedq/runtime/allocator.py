"""By default glibc hands each freed chunk back to the system, and faults it in again next time."""

import ctypes
import sys
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_KEPT_BYTES, _LARGEST_REUSED_BYTES = 32 << 20, 16 << 20
_LARGEST_REUSED_MODEL_BYTES = 64 << 20

# The same for a broker that we start. Other C libraries ignore it.
ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": str(_KEPT_BYTES),
    "MALLOC_MMAP_THRESHOLD_": str(_LARGEST_REUSED_BYTES),
}


def reuse_freed_memory() -> None:
    _set(_M_ARENA_MAX, 1)  # What one thread frees, the other can then use.
    _set(_M_TRIM_THRESHOLD, _KEPT_BYTES)
    _set(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)


@cache
def reuse_freed_models() -> None:
    """Each update frees the same few large arrays. A GWAS's vary, and would leave holes."""
    _set(_M_TRIM_THRESHOLD, 3 * _LARGEST_REUSED_MODEL_BYTES)
    _set(_M_MMAP_THRESHOLD, _LARGEST_REUSED_MODEL_BYTES)


def _set(option: int, value: int) -> None:
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(option, value)
