import gzip

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers.samples import assert_same, joined

from memguard import host
from memguard.readers import batches, chunking, chunks, read_csv, read_many
from memguard.records import Budget
from memguard.sources.dialect import missing_options

TABLE = pd.DataFrame(
    {"town": ["Zürich", "Köln", "Bern"], "n": [1, 2, 3], "price": [1.5, 1234.25, 0.75]}
)
PLAIN = "town,n,price\nZürich,1,1.5\nKöln,2,1234.25\nBern,3,0.75\n"
GERMAN = PLAIN.replace(",", ";").replace(".", ",")
# A file, and the options that pandas would need for it.
WRITTEN = {
    "plain": (PLAIN.encode(), None),
    "crlf and mark": (PLAIN.replace("\n", "\r\n").encode("utf-8-sig"), None),
    "tabs": (PLAIN.replace(",", "\t").encode(), "sep='\\t'"),
    "bars": (PLAIN.replace(",", "|").encode(), "sep='|'"),
    "german": (GERMAN.encode(), "sep=';', decimal=','"),
    "thousands": (GERMAN.replace("1234", "1.234").encode(), "sep=';', decimal=',', thousands='.'"),
    "excel hint": (f"sep=;\n{GERMAN}".encode(), "sep=';', skiprows=1, decimal=','"),
    "utf-16": (PLAIN.encode("utf-16"), "encoding='utf-16'"),
    "bare utf-16": (PLAIN.encode("utf-16-le"), "encoding='utf-16-le'"),
    "title": (f"Prices in 2024\n\n{PLAIN}".encode(), "skiprows=2"),
    "padded title": (f"Prices,,\n,,\n{PLAIN}".encode(), "skiprows=2"),
    "blank lines": (("\n" + PLAIN.replace("1.5\n", "1.5\n\n \n")).encode(), None),
    "spaces": (PLAIN.replace(",", ", ").encode(), "skipinitialspace=True"),
    "spaced": (GERMAN.replace("1234", "1 234").encode(), "sep=';', decimal=',', thousands=' '"),
    "no-break": (
        GERMAN.replace("1234", "1\xa0234").encode(),
        "sep=';', decimal=',', thousands='\\xa0', engine='python'",
    ),
    "grouped": (PLAIN.replace("1234.25", '"1,234.25"').encode(), "thousands=','"),
    "trailing": (PLAIN.replace("5\n", "5,\n").encode(), "index_col=False"),
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize("name", WRITTEN)
def test_a_csv_as_people_save_it(name, tmp_path):
    data, needed = WRITTEN[name]
    path = write(tmp_path / "PRICES.CSV", data)
    assert_same(joined(chunks(path, rows=2), TABLE), TABLE, index_type=False)
    hint = missing_options(path, {})
    assert (hint and hint.partition(": pass ")[2]) == (needed and f"{needed}.")
    if needed:
        options = eval(f"dict({needed})")
        assert missing_options(path, options) is None
        assert_same(read_csv(path, **options), TABLE)


@pytest.mark.parametrize(
    "text",
    [
        "id,tags\n1,a|b\n2,c|d\n",
        "note\na;b\nc;d\n",
        'id,pair\n1,"1,2,3"\n2,"4,5"\n',
        "a,b\nrow,1,2\nnext,3,4\n",
        ",a,b\n0,1,2\n",
        "id,,\n1,2,3\n",
        "1,,\n2,3,4\n5,6,7\n",
        "x\n1\n2\n",
        "",
    ],
)
def test_no_advice_for_a_file_that_needs_none(text, tmp_path):
    assert missing_options(write(tmp_path / "t.csv", text), {}) is None


def test_a_spreadsheets_padding_at_the_end_is_left_out(tmp_path):
    (frame,) = chunks(write(tmp_path / "t.csv", "x,y\r\n1,2\r\n,\r\n,\r\n\r\n"))
    assert frame.to_dict("list") == {"x": [1], "y": [2]}


def test_read_csv_names_the_missing_option(tmp_path):
    with pytest.warns(pd.errors.ParserWarning, match="semicolons.*sep=';'") as caught:
        assert read_csv(write(tmp_path / "t.csv", "a;b\n1;2\n")).shape == (1, 1)
    assert caught[0].filename == __file__
    with pytest.raises(UnicodeDecodeError, match="encoding='utf-16'"):
        read_csv(write(tmp_path / "t.csv", PLAIN.encode("utf-16")))
    with pytest.raises(pd.errors.ParserError, match=r"(?s)Expected 1 fields.*skiprows=2"):
        read_csv(write(tmp_path / "t.csv", f"Prices\nBy town\n{PLAIN}"))


def test_commas_inside_quotes_are_not_a_blank_row(tmp_path):
    (chunk,) = chunks(
        write(tmp_path / "t.csv", 'a,b\n1,"x\n,\ny"\n,\n2,z\n'), skip_blank_lines=True
    )
    assert chunk.to_dict("list") == {"a": [1, 2], "b": ["x\n,\ny", "z"]}


def test_text_among_numbers_is_pointed_out(tmp_path, small_pieces):
    for rows, message in (9, "because 'Total' is among"), (600, "only part of it is numbers"):
        path = write(tmp_path / "t.csv", "id,n\n" + "1,2\n" * rows + "Total,18\n")
        with pytest.warns(pd.errors.DtypeWarning, match=f"'id' is read as text, .*{message}"):
            assert next(chunks(path))["id"][0] == "1"


@pytest.mark.filterwarnings("ignore::pandas.errors.DtypeWarning")
def test_a_late_value_decides_the_dtype_of_every_chunk(tmp_path, small_pieces):
    write(tmp_path / "part-2.csv", "n,code,note\n" + "1,007,\n" * 20 + ",A7,\n")
    write(tmp_path / "part-10.CSV.gz", gzip.compress(b"note;n;code\nok;3;B\n"))
    write(tmp_path / "part-11.csv", "n,code,note\n")
    write(tmp_path / "README.md", "not data")
    want = pd.DataFrame(
        {
            "n": [1] * 20 + [np.nan, 3],
            "code": ["007"] * 20 + ["A7", "B"],
            "note": [np.nan] * 21 + ["ok"],
        }
    )
    for source in tmp_path, f"{tmp_path}/part-*":
        pieces = list(chunks(source, rows=10))
        assert [len(piece) for piece in pieces] == [10, 10, 1, 1]
        assert_same(joined(pieces, want), want, index_type=False)
    chosen = want[["code", "n"]]
    assert_same(joined(chunks(tmp_path, columns=["code", "n"]), chosen), chosen, index_type=False)


def test_json_lines_may_leave_out_keys(tmp_path):
    first = write(tmp_path / "a.jsonl", '\ufeff{"a": 1}\n\n{"a": 2}\n')
    second = write(tmp_path / "b.json", '{"b": "x"}\n')
    want = pd.DataFrame({"a": [1, 2, np.nan], "b": [np.nan, np.nan, "x"]})
    assert_same(
        joined(chunks([first, write(tmp_path / "c.jsonl", ""), second], rows=1), want),
        want,
        index_type=False,
    )


def test_parquet_shards_and_partitions(tmp_path):
    for part, values in enumerate([[1, 2, 3], [4, None]]):
        (folder := tmp_path / f"part={part}").mkdir()
        table = pa.table(
            {"k": values, "c": pa.array(["yx"[part]] * len(values)).dictionary_encode()}
        )
        pq.write_table(table, folder / "0.parquet")
    want = pd.read_parquet(tmp_path)
    assert_same(joined(chunks(tmp_path, rows=2), want), want, index_type=False)
    want = want[["k", "c"]]
    assert_same(joined(chunks(f"{tmp_path}/*/*.parquet"), want), want, index_type=False)


def test_a_table_without_rows_gives_one_empty_chunk(tmp_path):
    TABLE.to_parquet(path := tmp_path / "t.parquet")
    (chunk,) = chunks(path, filters=[("n", ">", 9)])
    assert_same(chunk, TABLE.iloc[:0])
    (chunk,) = chunks(write(tmp_path / "t.csv", "a,b\n"), reader=pd.read_csv)
    assert (list(chunk), len(chunk)) == (["a", "b"], 0)


def test_chunks_are_sized_to_the_budget(tmp_path, monkeypatch):
    pd.DataFrame(np.ones((5000, 10))).add_prefix("c").to_parquet(path := tmp_path / "t.parquet")
    monkeypatch.setattr(host, "budget", lambda: Budget(10**6, 360_000, 640_000, "a test"))
    sizes = [chunk.memory_usage(index=False).sum() for chunk in chunks(path)]
    assert 70_000 < max(sizes) <= 80_000
    assert sum(sizes) == 400_000


def test_given_dtypes_save_the_first_reading(tmp_path, monkeypatch):
    monkeypatch.delattr(chunking, "survey")
    dtype = {"town": str, "n": "int8", "price": "float32"}
    want = pd.read_csv(path := write(tmp_path / "t.csv", PLAIN), dtype=dtype)
    assert_same(joined(chunks(path, rows=2, dtype=dtype), want), want, index_type=False)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a.csv": "x;y\nk;1,234\n"}, {}, r"a\.csv: 1,234 could have .* decimal=','"),
        ({"a.csv": "x;y,z\nk;l,m\n"}, {}, r"a\.csv: .* commas or semicolons: pass sep="),
        ({"a.csv": "x,y\n1,2\n", "b.csv": "x\n1\n"}, {}, r"b\.csv has no column 'y'"),
        ({"a.csv": "x\n1\n", "b.csv": "x,y\n1,2\n"}, {}, r"b\.csv has a column 'y'"),
        ({"a.csv": "x\n1\n", "b.csv": "x\nk\n"}, {}, r"'x' is \w+ in .*b\.csv but int64 in .*a"),
        ({"a.csv": "x\n1\n", "b.jsonl": '{"x": 1}'}, {}, r"b\.jsonl is JSON lines, but"),
        ({"a.csv": "x;y\nk;1.234\n"}, {}, r"a\.csv: 1\.234 could have .* thousands='\.'"),
        ({"a.csv": "x,y\n1,2,500\n3,4\n5,6\n"}, {}, r"a\.csv: its first row has more fields"),
        ({"a.csv": "x,,\nk,l,m\nn,o,p\n"}, {}, r"a\.csv: line 1 could be a title or the header"),
        ({"a.csv": "x,y\n1,2\n,\n3,4\n"}, {}, r"a\.csv: line 3 is ',', .* skip_blank_lines="),
        ({"a.csv": ""}, {}, r"a\.csv: No columns"),
        ({"a.csv": "x,y\n" + "1,2\n" * 4 + "1,2,3\n"}, {}, r"a\.csv: .* line 6"),
        ({"a.csv": b"x\n" + b"k\n" * 140_000 + b"\xe9\n"}, {}, r"a\.csv is not all utf-8"),
        ({"a.csv": b"PK\3\4\x14\0\0\0workbook"}, {}, r"a\.csv is not CSV"),
        ({"a.jsonl": '{"x": 1}\n// note\n'}, {}, r"a\.jsonl: .* Line 2 is not a JSON record"),
        ({"a.parquet": "junk"}, {}, r"a\.parquet"),
        ({"a.jsonl": '{"x": 1}'}, {"columns": ["y"]}, r"a\.jsonl has no column 'y'"),
        ({"a.csv": "x\n1\n"}, {"rows": 0}, "positive whole number"),
        ({"a.csv": "x\n1\n"}, {"engine": "pyarrow"}, "can't be read in chunks: the pyarrow"),
    ],
)
def test_a_message_names_the_file_and_the_cause(files, options, message, tmp_path):
    for name, text in files.items():
        write(tmp_path / name, text)
    with pytest.raises(ValueError, match=message):
        list(chunks(tmp_path, **options))


def test_a_wrong_source_fails_at_the_call(tmp_path):
    with pytest.raises(FileNotFoundError, match="No file matches"):
        chunks(tmp_path / "*.csv")
    with pytest.raises(FileNotFoundError, match="has no CSV"):
        chunks(tmp_path)
    with pytest.raises(TypeError, match="not DataFrame"):
        chunks(TABLE)
    with pytest.raises(TypeError, match="rows= instead of chunksize="):
        chunks(tmp_path, chunksize=5)


def test_separators_that_end_every_line_make_no_column(tmp_path):
    write(tmp_path / "1.csv", "a,b,,\n1,2,,\n")
    write(tmp_path / "2.csv", "a,b\n3,4\n")
    assert pd.concat(chunks(tmp_path)).to_dict("list") == {"a": [1, 3], "b": [2, 4]}
    late = write(tmp_path / "3.csv", "a,b,\n" + "1,2,\n" * 900 + "1,2,3\n")
    assert pd.concat(chunks(late))["Unnamed: 2"].sum() == 3


def test_a_late_value_after_the_last_separator_is_kept(tmp_path):
    path = write(tmp_path / "t.csv", "a,b\n" + "1,2,\n" * 900 + "1,2,3\n")
    assert pd.concat(chunks(path))["Unnamed: 2"].sum() == 3


@pytest.mark.parametrize(("skip", "rows"), [(True, 2), (False, 3)])
def test_a_row_of_separators_goes_or_stays_as_asked(skip, rows, tmp_path):
    path = write(tmp_path / "t.csv", "a,b\n1,2\n,\n3,4\n")
    assert len(next(chunks(path, skip_blank_lines=skip))) == rows


def test_thousands_marks_make_no_number_of_a_date(tmp_path):
    path = write(tmp_path / "t.csv", "day;price\n01.02.2024;1.234,5\n")
    with pytest.warns(pd.errors.DtypeWarning, match="'day' is read as text"):
        assert next(chunks(path)).to_dict("list") == {"day": ["01.02.2024"], "price": [1234.5]}


def test_a_later_partition_with_another_column_is_named(tmp_path):
    for part, columns in enumerate([["n"], ["n", "price"]]):
        (tmp_path / f"part={part}").mkdir()
        TABLE[columns].to_parquet(tmp_path / f"part={part}" / "0.parquet")
    with pytest.raises(ValueError, match=r"part=1.0\.parquet has a column 'price'"):
        chunks(tmp_path)


def test_small_decimals_in_json_keep_their_digits(tmp_path):
    path = write(tmp_path / "t.jsonl", '{"p": 0.00000000000000000125}\n{"p": 0.3}\n')
    assert next(chunks(path))["p"].tolist() == [1.25e-18, 0.3]


@pytest.mark.parametrize("early_rows", [0, 140_000])
@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_text_that_is_not_unicode_needs_its_encoding(name, early_rows, tmp_path):
    header, row = ("town\n", "{}\n") if name == "t.csv" else ("", '{{"town": "{}"}}\n')
    text = header + row.format("k") * (early_rows // len(row) * 3) + row.format("Москва")
    path = write(tmp_path / name, text.encode("cp1251"))
    reads = [lambda: list(chunks(path)), lambda: batches(path)]
    if name == "t.csv":
        reads += [lambda: read_csv(path), lambda: list(chunks(path, reader=pd.read_csv))]
    else:
        reads += [lambda: read_many([path], pd.read_json, lines=True)]
    for read in reads:
        with pytest.raises(UnicodeDecodeError, match=f"{name} is not all utf-8: pass encoding= "):
            read()
    assert pd.concat(chunks(path, encoding="cp1251"))["town"].iloc[-1] == "Москва"


def test_text_that_is_padded_with_nuls_is_still_a_csv(tmp_path):
    path = write(tmp_path / "export.csv", "city,n\nOslo\0\0,1\nRome,2\n")
    pd.testing.assert_frame_equal(next(chunks(path)), pd.read_csv(path))


@pytest.mark.parametrize("price", ["$1.5", "15%", "-2.25 €"])
def test_numbers_with_a_unit_are_named(tmp_path, price):
    path = write(tmp_path / "prices.csv", f"id,price\n1,{price}\n2,{price}\n")
    with pytest.warns(pd.errors.DtypeWarning, match="column 'price' is read as text"):
        assert next(chunks(path))["price"].tolist() == [price, price]
