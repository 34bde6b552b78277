"""Some versions of pandas unpack a ZIP file's member whole before they read it."""

from __future__ import annotations

import functools
import io
import zipfile
from typing import Any

from memguard.sources.calls import is_path, local_path
from memguard.sources.text import compression_of


@functools.cache
def _unpacks_whole() -> bool:
    from pandas.io.common import get_handle

    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("member", "")
    with get_handle(buffer, "rb", compression="zip", is_text=False) as handles:
        return isinstance(handles.handle, io.BytesIO)


def unzipped_whole(source: Any, options: dict[str, Any]) -> tuple[int, int] | None:
    """The packed and the unpacked size, if a reader of pandas would unpack this source whole."""
    if not is_path(source) or compression_of(source, options.get("compression", "infer")) != "zip":
        return None
    if not _unpacks_whole() or not zipfile.is_zipfile(path := local_path(source)):
        return None
    with zipfile.ZipFile(path) as archive:
        return next(((one.compress_size, one.file_size) for one in archive.infolist()), None)
