"""polars in a child without seccomp: its native writers are refused."""

from __future__ import annotations

import io
import re
from typing import Any

from memguard.sandbox.native_code import NativeCode, refuse_calls


def _refuse_writers(polars: Any) -> None:
    def stays_in_memory(_: Any, target: Any = None, *__: Any, **options: Any) -> bool:
        target = next((options[name] for name in ("file", "path") if name in options), target)
        return target is None or isinstance(target, io.BytesIO | io.StringIO)

    for kind in (polars.DataFrame, polars.LazyFrame, type(polars.lit(0).meta)):
        writers = (name for name in dir(kind) if re.match("write_|sink_|serialize", name))
        refuse_calls(kind, " ".join(writers), stays_in_memory)
    refuse_calls(polars.DataFrame, "write_database write_delta write_iceberg write_clipboard")
    refuse_calls(polars.plugins, "register_plugin_function")


NATIVE_CODE = NativeCode(r"_?polars\w*", patches={"polars": _refuse_writers})
