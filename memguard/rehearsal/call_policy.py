"""Calls that a rehearsal doesn't make: their work is done elsewhere."""

from __future__ import annotations

from memguard import adapters
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.findings import CannotRehearse
from memguard.words import names

_PARALLEL = "it hands work to other threads or processes"
_NETWORK = "it uses the network"
# These libraries have no adapter. One with an adapter says this in its ``Traits``.
_OUT_OF_REACH = {
    **dict.fromkeys(names("multiprocessing multiprocess concurrent threading thread"), _PARALLEL),
    **dict.fromkeys(
        names(
            "socket http requests httpx aiohttp urllib3 ftplib smtplib boto3 botocore google "
            "kaggle kagglehub huggingface_hub wget gdown psycopg psycopg2 pymysql pymongo redis"
        ),
        _NETWORK,
    ),
    **dict.fromkeys(names("pyspark vaex"), "{library} computes lazily, elsewhere"),
    **dict.fromkeys(names("sqlalchemy"), "it may query a database server"),
    "subprocess": "it runs a program",
    "mmap": "it maps memory itself",
    "ctypes": "it calls native code",
}
_HARMLESS = names(
    "cpu_count Lock RLock get_context current_process current_thread freeze_support "
    "get_start_method set_start_method"
)
_SQLITE_READS = names("connect cursor close fetchone fetchmany")


def vet(call: Call) -> None:
    """Raise ``CannotRehearse`` for a call that would reach outside the rehearsal's process."""
    library = call.library
    if reason := _OUT_OF_REACH.get(library) or adapters.traits_of(library).out_of_reach:
        if call.name not in _HARMLESS:
            raise CannotRehearse(reason.format(library=library))
    elif call.module.startswith("urllib.request"):
        raise CannotRehearse(_NETWORK)
    elif library == "joblib" and call.name == "Parallel":
        raise CannotRehearse(_PARALLEL)
    elif library == "sqlite3" and call.name not in _SQLITE_READS and not _is_select(call):
        raise CannotRehearse("it runs a database statement")


def _is_select(call: Call) -> bool:
    return call.name == "execute" and str(call.args[0]).lstrip().lower().startswith("select")
