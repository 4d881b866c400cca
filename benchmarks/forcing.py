"""Listing and forcing the kernels' routes. See `Route` in csrc/core/kernel.h."""

import contextlib
import ctypes
import itertools
import os
from collections.abc import Iterator

type Library = ctypes.CDLL | str | os.PathLike[str]

# The values of Route::Forced.
_UNFORCED, _NEVER, _ALWAYS = range(3)


def _opened(library: Library) -> ctypes.CDLL:
    return library if isinstance(library, ctypes.CDLL) else ctypes.CDLL(os.fspath(library))


def route_names(library: Library) -> list[str]:
    """Every route of a kernel library, which is given by its path or already open."""
    name_at = _opened(library).torchroi_route_name
    name_at.argtypes = [ctypes.c_size_t]
    name_at.restype = ctypes.c_char_p
    names = itertools.takewhile(bool, map(name_at, itertools.count()))
    return [name.decode() for name in names]


@contextlib.contextmanager
def forced(library: Library, name: str, taken: bool) -> Iterator[None]:
    """Makes kernels take a route wherever it can do the work, or never; afterwards they choose."""
    force = _opened(library).torchroi_force_route
    force.argtypes = [ctypes.c_char_p, ctypes.c_int]
    force.restype = ctypes.c_bool
    if not force(name.encode(), _ALWAYS if taken else _NEVER):
        raise ValueError(f"forced: name must be one of {route_names(library)}, got {name!r}")
    try:
        yield
    finally:
        force(name.encode(), _UNFORCED)
