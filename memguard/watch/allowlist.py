"""The code that may be refused memory or stopped in mid-call. All other code is only interrupted.

A library is added here only with cells in ``benchmarks/matrix`` that show it to fail cleanly and
to fill what it reserves. An adapter's ``allowlist`` module adds to the lists of the same names.
"""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass

from memguard import adapters
from memguard.watch.shared_state import Refusable
from memguard.words import names


@dataclass(frozen=True)
class Library:
    """A package whose statements may run under the address-space limit."""

    refusable: Refusable
    # If given, a statement may use no other attribute of the package or of its ``classes``.
    only: frozenset[str] | None = None
    classes: tuple[str, ...] = ()
    never: frozenset[str] = frozenset()
    # What holds for a statement that mentions any other name.
    otherwise: Library | None = None


_NUMPY = Library(
    Refusable.AT_ANY_LIMIT,
    only=names(
        """T abs all any append arange argmax argmin argsort array asarray ascontiguousarray astype
        clip column_stack concatenate copy corrcoef cov cumsum diff dot dtype einsum fill flatten
        float32 float64 full full_like hstack indices inf int8 int16 int32 int64 item linspace max
        mean meshgrid min nan nbytes ndim newaxis nonzero ones ones_like outer pi prod random ravel
        repeat reshape resize round shape size sort split stack std sum take tile tobytes tolist
        transpose uint8 var vstack where"""
    ),
    classes=("ndarray",),
    otherwise=Library(
        Refusable.AT_REAL_LIMIT,
        never=names("bincount empty empty_like linalg memmap mmap_mode ndarray zeros"),
    ),
)
# These reach BLAS, which ends the process when it is refused the buffer that it reserves.
BLAS = names(
    """@ convolve corrcoef correlate cov dot einsum inner kron matmul matvec multivariate_normal
    polyfit polynomial tensordot vdot vecdot vecmat"""
)
BLAS_BUFFER = 2**27

PYTHON = names(
    """abc array bisect builtins cmath collections copy csv dataclasses datetime decimal enum
    fractions functools glob heapq io itertools json math operator pathlib posixpath random re
    reprlib statistics string textwrap time typing"""
)

LIBRARIES = {
    **dict.fromkeys(PYTHON, Library(Refusable.AT_ANY_LIMIT)),
    # These hold much of the process, which they don't run, so what they refer to isn't followed.
    **dict.fromkeys(names("logging tqdm warnings"), Library(Refusable.AT_ANY_LIMIT)),
    "gc": Library(Refusable.AT_ANY_LIMIT, only=names("collect disable enable")),
    "os": Library(
        Refusable.AT_ANY_LIMIT, only=names("close getcwd listdir open path read sep walk write")
    ),
    "numpy": _NUMPY,
    "pyarrow": Library(
        Refusable.AT_REAL_LIMIT,
        never=names("acero allocate_buffer csv group_by join join_asof read_csv read_json"),
    ),
    **{
        package: Library(Refusable.AT_REAL_LIMIT, never=names(never))
        for package, never in adapters.listed("allowlist", "LIBRARIES")
    },
    **dict.fromkeys(
        names("bz2 gzip lzma pickle zipfile zlib"),
        Library(Refusable.AT_REAL_LIMIT, never=names("LZMACompressor bufsize compress preset")),
    ),
    **dict.fromkeys(
        names("cv2 duckdb h5py igraph jax jaxlib lxml msgspec netCDF4 rapidfuzz shapely sqlite3"),
        Library(Refusable.AT_REAL_LIMIT),
    ),
}
# These reserve address space at any time once they drive a GPU.
GPU_USERS = names("cv2 jax jaxlib").union(adapters.listed("allowlist", "GPU_USERS"))
# Built-in functions that run code which can't be seen, or that reserve without filling.
OTHER_BUILTINS = names("__import__ breakpoint bytes eval exec globals locals vars")
# Methods that reserve as much as they are told, and a keyword that does.
SIZED_READS = names("read read1 readline")
RESERVING = names("buffering")

# Native code that passes on a Python exception, from a callback or from NumPy's allocator.
PASSES_ON_ERRORS = names("duckdb h5py lxml numpy pandas pyarrow").union(
    adapters.listed("allowlist", "PASSES_ON_ERRORS")
)
# Modules that go on to fill the arrays that they get from `np.empty` or `np.zeros`.
FILL_THEIR_ARRAYS = (
    *("h5py.", "memguard.", "numpy.", "pandas.", "pyarrow."),
    *adapters.listed("allowlist", "FILL_THEIR_ARRAYS"),
)


def refusable(package: str, mentioned: set[str]) -> Refusable:
    """At which limit a statement may be refused that uses this listed package and these names."""
    library: Library | None = LIBRARIES[package]
    while library:
        is_known = library.only is None or (
            package in sys.modules and _other_attributes(package).isdisjoint(mentioned)
        )
        if is_known and library.never.isdisjoint(mentioned):
            return library.refusable
        library = library.otherwise
    return Refusable.NO


@functools.cache
def _other_attributes(package: str) -> frozenset[str]:
    library, module = LIBRARIES[package], sys.modules[package]
    owners = [module, *(getattr(module, name) for name in library.classes)]
    ufuncs = {name for name, value in vars(module).items() if type(value).__name__ == "ufunc"}
    found = {name for owner in owners for name in dir(owner)}
    return frozenset(found - ufuncs - (library.only or set()))
