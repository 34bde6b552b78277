"""Excel, polars and images."""

import pandas as pd
import pytest
from sources.reads import assert_stands_for, describe, trips

from memguard.sources import excel, images


@pytest.fixture(scope="module")
def workbook(tmp_path_factory):
    pytest.importorskip("openpyxl")
    path = tmp_path_factory.mktemp("excel") / "t.xlsx"
    with pd.ExcelWriter(path) as writer:
        trips(1_500).to_excel(writer, sheet_name="all", index=False)
        trips(30).to_excel(writer, sheet_name="few", index=False)
    return path


@pytest.fixture(autouse=True)
def short_tops(monkeypatch):
    monkeypatch.setattr(excel, "_SHEET_BYTES", 30_000)
    monkeypatch.setattr(excel, "_STRINGS_BYTES", 2_000)


@pytest.mark.parametrize(
    "options",
    [{}, {"sheet_name": "few"}, {"usecols": "A:C", "nrows": 700}, {"header": None}],
    ids=str,
)
def test_a_sheet(workbook, options):
    load = describe(pd.read_excel, workbook, **options)
    assert load.rows_error == 0
    assert_stands_for(load, pd.read_excel(workbook, **options), 400)


def test_every_sheet(workbook):
    with pd.ExcelFile(workbook) as opened:
        load = describe(opened.parse, None)
    assert {name: len(frame) for name, frame in load.sample(500).items()} == {"all": 500, "few": 10}


def test_polars_frames_are_sized_without_polars(tmp_path):
    pl = pytest.importorskip("polars")
    frame = trips(5_000).assign(day="2024-01-02", text=[f"{k:040d}x" for k in range(5_000)])
    for part in "ab":
        frame.to_csv(tmp_path / f"{part}.csv", index=False)
        frame.to_parquet(tmp_path / f"{part}.parquet")
    for reader, ending in [(pl.read_csv, "csv"), (pl.read_parquet, "parquet")]:
        load = describe(reader, tmp_path / f"*.{ending}", columns=["id", "day", "text"])
        sample, real = load.sample(100), reader(tmp_path / f"a.{ending}")
        assert load.rows == 10_000
        assert pl.from_arrow(sample).schema == real.select("id", "day", "text").schema
        assert load.result_bytes(sample) == pytest.approx(10_000 * (8 + 16 + 16 + 41), rel=0.02)
        assert describe(reader, tmp_path / f"a.{ending}", n_rows=70).rows == 70


@pytest.mark.parametrize("ending", ["png", "jpg", "bmp"])
def test_images_unseen_may_be_larger(tmp_path, ending):
    image = pytest.importorskip("PIL.Image")
    paths = [tmp_path / f"{k}.{ending}" for k in range(4)]
    for path, side in zip(paths, [10, 10, 10, 30], strict=True):
        image.new("RGB", (side, 2 * side)).save(path)
    (tmp_path / "labels.txt").write_text("no image")
    assert images.pixel_ratio(paths[:2], [*paths, tmp_path / "labels.txt"]) == 3
    assert images.pixel_ratio([tmp_path / "missing"], paths) is None
