import pytest

from memguard.readers import (
    buffers,
    csv_stream,
    json_stream,
    parquet_fill,
    sql_stream,
    whole_tables,
)


@pytest.fixture
def small_pieces(monkeypatch):
    """Make a table of a few dozen rows take the paths of a large one."""
    monkeypatch.setattr(buffers, "GROW_ABOVE", 64)
    monkeypatch.setattr(buffers, "_MIN_SEGMENT", 64)
    monkeypatch.setattr(csv_stream, "piece_rows", lambda width: 8)
    monkeypatch.setattr(json_stream, "PIECE_TEXT", 400)
    monkeypatch.setattr(sql_stream, "PIECE_ROWS", 7)
    monkeypatch.setattr(parquet_fill, "WORKER_BYTES", 1)
    monkeypatch.setattr(parquet_fill, "release_unused", lambda: None)


@pytest.fixture
def lean_loads(monkeypatch):
    """Gets an entry for each read that ends without being handed to pandas."""
    finished = []

    def recorded(function):
        def record(*args, **kwargs):
            result = function(*args, **kwargs)
            if result is not None:
                finished.append(function.__name__)
            return result

        return record

    for module, name in (
        (whole_tables, "load"),
        (parquet_fill, "read"),
        (parquet_fill, "read_together"),
    ):
        monkeypatch.setattr(module, name, recorded(getattr(module, name)))
    return finished
