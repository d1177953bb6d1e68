"""Compilation of numeric kernels with numba."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a function on its first call, with the `numba.njit` `options` and no GIL.

    The machine code is cached in `NUMBA_CACHE_DIR`, beside the source, or in the user's cache directory. If none is
    writable, each process compiles it again. The temporary directory is no substitute: numba's cache is a pickle.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, nogil=True, **options)(function)
        except RuntimeError as error:
            if "no locator available" not in str(error):
                raise
            return njit(nogil=True, **options)(function)

    return decorate
