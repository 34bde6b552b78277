"""Calls that a rehearsal must not make: it couldn't see their memory, or undo their effect."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Iterable
from typing import Any

from memguard.rehearsal.calls import Call
from memguard.rehearsal.findings import Halt
from memguard.rehearsal.words import names

# Libraries with native code whose large allocations tracemalloc, Arrow's pools or a rule can see.
_VISIBLE = names(
    "numpy pandas pyarrow scipy sklearn PIL cv2 skimage statsmodels numexpr bottleneck regex "
    "yaml orjson ujson simplejson openpyxl nltk networkx matplotlib psutil memguard pydantic "
    "dateutil IPython ipykernel polars spacy"
)
_PARALLEL = "it hands work to other threads or processes"
_NETWORK = "it uses the network"
_OUT_OF_REACH = {
    **dict.fromkeys(names("multiprocessing multiprocess concurrent threading thread"), _PARALLEL),
    **dict.fromkeys(
        names(
            "socket http requests httpx aiohttp urllib3 ftplib smtplib boto3 botocore google "
            "kaggle kagglehub huggingface_hub wget gdown psycopg psycopg2 pymysql pymongo redis"
        ),
        _NETWORK,
    ),
    **dict.fromkeys(
        names("dask distributed ray modin pyspark vaex"), "{library} computes lazily, elsewhere"
    ),
    **dict.fromkeys(names("sqlalchemy"), "it may query a database server"),
    "subprocess": "it runs a program",
    "mmap": "it maps memory itself",
    "ctypes": "it calls native code",
}
_HARMLESS = names(
    "cpu_count Lock RLock get_context current_process current_thread freeze_support "
    "get_start_method set_start_method"
)
_NETWORKS = names("torch keras tensorflow jax onnxruntime")
_SQLITE_READS = names("connect cursor close fetchone fetchmany")
_MODEL_SUFFIXES = ("Classifier", "Regressor", "Ranker")

# Without containment, only these are called.
_PURE_LIBRARIES = names(
    "math cmath re string textwrap operator itertools collections functools statistics datetime "
    "decimal fractions posixpath ntpath genericpath fnmatch glob copy json typing dataclasses enum "
    "heapq bisect unicodedata array struct hashlib calendar"
)
_PURE_BY_NAME = {
    "builtins": names(
        "abs all any ascii bin bool bytearray bytes callable chr complex dict divmod enumerate "
        "filter float format frozenset hasattr hash hex id int isinstance issubclass iter len list "
        "map max min next object oct ord pow range repr reversed round set slice sorted str sum "
        "tuple type zip"
    ),
    "os": names("listdir scandir walk getcwd fspath getenv stat cpu_count get"),
    "pathlib": names(
        "Path PurePath PosixPath WindowsPath absolute as_posix cwd exists expanduser glob home "
        "is_dir is_file iterdir joinpath match relative_to resolve rglob stat with_name with_stem "
        "with_suffix"
    ),
    "time": names("time perf_counter monotonic process_time strftime localtime"),
    "io": names("StringIO BytesIO read readline readlines write getvalue close seek tell"),
    "csv": names("reader DictReader"),
}
_PURE_BY_NAME["posix"] = _PURE_BY_NAME["nt"] = _PURE_BY_NAME["os"]
_DATA_LIBRARIES = names("numpy pandas pyarrow scipy sklearn polars random")
# The parts of those libraries that reach files, settings or other processes.
_IMPURE_MODULES = (
    "numpy.ctypeslib", "numpy.f2py", "numpy.lib._npyio", "numpy.lib.npyio", "numpy.lib.format",
    "numpy.lib._format", "numpy.lib._datasource", "numpy.testing", "pandas._config", "pandas.io",
    "pandas.testing", "pandas._testing", "pyarrow.", "scipy.io", "scipy.datasets",
    "sklearn.datasets._", "sklearn._config", "polars.io", "polars.config", "polars.catalog",
)  # fmt: skip
_PURE_MODULES = ("pyarrow.lib", "pyarrow.compute", "pyarrow.types", "sklearn.datasets._samples")
_IMPURE_PARTS = (
    "read", "write", "save", "load", "dump", "open", "sink", "scan", "fetch", "register", "file",
    "File", "memmap", "memory_map", "stream", "Stream", "clipboard", "seterr", "setbufsize",
    "set_print", "_option", "_pool", "_count_", "set_cpu", "set_io", "enable_", "serialize",
    "set_random", "collect", "test", "Search", "cross_val", "_curve",
)  # fmt: skip
_PURE_DESPITE_NAME = names("train_test_split json_normalize ParquetFile dataset ParquetDataset")
_PURE_CONVERSIONS = names(
    "to_numpy to_list to_dict to_frame to_records to_series to_period to_timestamp to_datetime "
    "to_timedelta to_numeric to_pandas to_pylist to_pydict to_flat_index to_string to_arrow "
    "to_pydatetime to_offset to_dummies to_dicts to_lowercase to_uppercase to_batches"
)


def vet(call: Call, *, in_trial: bool = False) -> None:
    """Raise ``Halt`` for a call whose memory a rehearsal wouldn't see."""
    library = call.library
    if reason := _OUT_OF_REACH.get(library):
        if call.name not in _HARMLESS:
            raise Halt(reason.format(library=library))
    elif call.module.startswith("urllib.request") or call.name.startswith("fetch_"):
        raise Halt(_NETWORK)
    elif library == "joblib" and call.name == "Parallel":
        raise Halt(_PARALLEL)
    elif library == "sqlite3" and call.name not in _SQLITE_READS and not _is_select(call):
        raise Halt("it runs a database statement")
    elif in_trial and library not in _NETWORKS:
        return
    elif _has_hidden_memory(library) and not call.name.endswith(_MODEL_SUFFIXES):
        raise Halt(f"`{call.name}` allocates inside {library}, where a rehearsal can't see")


def refuse_hidden_work(values: Iterable[Any]) -> None:
    """A trial sees what any library keeps, but not the working memory of a neural network."""
    for value in values:
        module = isinstance(value, types.ModuleType)
        homes = [value.__name__] if module else [base.__module__ for base in type(value).__mro__]
        for home in homes:
            if (library := home.partition(".")[0]) in _NETWORKS or ".pipelines." in home:
                raise Halt(f"its function allocates inside {library}, where a rehearsal can't see")


def _is_select(call: Call) -> bool:
    return call.name == "execute" and str(call.args[0]).lstrip().lower().startswith("select")


@functools.cache
def _has_hidden_memory(library: str) -> bool:
    if library in _VISIBLE or library in sys.stdlib_module_names:
        return False
    if library in (
        "lightgbm",
        "xgboost",
        "catboost",
        "keras",
        "transformers",
        "datasets",
        "duckdb",
        "jax",
    ):
        return True
    files = (
        getattr(module, "__dict__", {}).get("__file__") or ""
        for name, module in list(sys.modules.items())
        if name.partition(".")[0].lstrip("_") == library
    )
    return any(file.endswith((".so", ".pyd")) for file in files)


def require_pure(call: Call) -> None:
    """Raise ``Halt`` unless a call is known to change nothing outside its own operands."""
    if not _is_pure(call):
        raise Halt(f"`{call.name}` might change something, and the rehearsal isn't contained here")


def _is_pure(call: Call) -> bool:
    library, name = call.library, call.name
    if library in _PURE_LIBRARIES:
        return name not in ("attrgetter", "methodcaller", "call", "dump")
    if library == "builtins":
        is_error = isinstance(call.function, type) and issubclass(call.function, Exception)
        plain_method = call.receiver is not None and not isinstance(call.receiver, types.ModuleType)
        return is_error or plain_method or name in _PURE_BY_NAME[library]
    if library in _PURE_BY_NAME:
        return name in _PURE_BY_NAME[library]
    if library not in _DATA_LIBRARIES:
        return call.module in (
            "memguard.rehearsal.repeats.rounds",
            "memguard.rehearsal.rules.effects",
        )
    if name in _PURE_DESPITE_NAME:
        return not any(
            "://" in str(argument) for argument in call.args[:1] if isinstance(argument, str)
        )
    if call.module.startswith(_IMPURE_MODULES) and not call.module.startswith(_PURE_MODULES):
        return False
    if name.startswith("to_"):
        return name in _PURE_CONVERSIONS
    return not any(part in name for part in _IMPURE_PARTS) and call.kwargs.get("n_jobs") in (
        None,
        1,
    )


def is_constant(value: Any) -> bool:
    """Whether a module's or a class's attribute can be used without any risk of changing it."""
    unchanging = (int, float, str, bytes, bool, tuple, frozenset, type(None), types.ModuleType)
    return (
        isinstance(value, unchanging) or callable(value) or type(value).__name__ in _CONSTANT_TYPES
    )


_CONSTANT_TYPES = names(
    "NAType NaTType CClass RClass IndexExpression _IndexSlice timezone RegexFlag"
)
