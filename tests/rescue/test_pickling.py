"""What the rescue's pickler writes comes back the same, and writing it takes almost no memory."""

import array
import collections
import dataclasses
import random
import sys
import tracemalloc
import zlib

import cloudpickle
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from memguard.rescue import index
from memguard.rescue.loading import Loader, Unloadable
from memguard.rescue.memo import Memo
from memguard.rescue.pickler import Pickler

MB = 10**6


class Shelf:
    """Variables in a folder, as a rescue leaves them."""

    def __init__(self, folder):
        self.folder = str(folder)
        self.index = index.Index(self.folder, 0, index.PYTHON, [])

    def save(self, namespace):
        pickler = Pickler(namespace, Memo(f"{self.folder}/memo"))
        names = [name for name in namespace if not name.startswith("__")]
        for number, name in enumerate(names, start=1):
            found = index.Variable(number, [name], "", False, failure="")
            with open(index.file_of(self.folder, number), "wb") as file:

                def write(data, file=file, found=found):
                    found.size += file.write(data)
                    found.checksum = zlib.crc32(data, found.checksum)

                pickler.dump(namespace[name], write)
            pickler.keep(number)
            found.needs, found.has_code = sorted(pickler.needs), pickler.has_code
            self.index.variables[number] = found

    def load(self):
        namespace = {}
        loader = Loader(self.index, namespace)
        for each in self.index.saved():
            namespace[each.names[0]] = loader.load(each)
        return namespace

    def facts(self, name):
        return next(each for each in self.index.saved() if each.names == [name])


@pytest.fixture
def shelf(tmp_path):
    return Shelf(tmp_path)


def cell(code):
    namespace = {"__name__": "__main__"}
    exec(code, namespace)
    return namespace


def random_graph(seed):
    """Containers that refer to each other at random, in circles too."""
    rng = random.Random(seed)
    atoms = [None, True, 0, -1, 2**70, 1.5, -0.0, 2j, "", "é\ud800", b"\0", "x" * 300_000]
    nodes = [
        rng.choice([list, dict, collections.deque, collections.OrderedDict])() for _ in range(12)
    ]
    mutable = list(nodes)
    for _ in range(6):
        nodes.append(tuple(rng.choices(nodes + atoms, k=rng.randrange(3))))
    for node in mutable:
        for key in range(rng.randrange(4)):
            item = rng.choice(rng.choice([nodes, atoms]))
            node.update({key: item}) if isinstance(node, dict) else node.append(item)
    return {f"v{n}": node for n, node in enumerate(rng.sample(nodes, 3))}


def assert_same_graph(left, right, pairs):
    assert type(left) is type(right)
    if not isinstance(left, list | dict | tuple | collections.deque):
        assert repr(left) == repr(right)
        return
    if not isinstance(left, tuple):
        if id(left) in pairs:
            assert pairs[id(left)] is right
            return
        assert not any(right is other for other in pairs.values())
        pairs[id(left)] = right
    if isinstance(left, dict):
        assert list(left) == list(right)
        left, right = left.values(), right.values()
    for one, other in zip(left, right, strict=True):
        assert_same_graph(one, other, pairs)


def test_what_was_one_object_comes_back_as_one(tmp_path):
    for seed in range(150):
        shelf, before = Shelf(tmp_path), random_graph(seed)
        shelf.save(before)
        assert_same_graph(before, shelf.load(), {})


def test_sharing_outlasts_the_memo_in_memory(shelf):
    records = [{"n": n} for n in range(10_000)]
    shelf.save({"records": records, "test": records[::2]})
    after = shelf.load()
    assert after["records"] == records
    assert all(a is b for a, b in zip(after["records"][::2], after["test"], strict=True))


def test_large_and_odd_containers(shelf):
    before = {
        "mixed": [*range(3000), [1], *map(str, range(3000)), b"y" * MB, bytearray(b"z" * MB)],
        "long": tuple(range(5000)),
        "sets": [set(range(3000)), frozenset("ab"), set()],
        "mapping": {str(n): n / 3 for n in range(3000)},
        "counts": collections.Counter("abca"),
        "lists": collections.defaultdict(list, a=[1]),
        "packed": [array.array("d", range(50_000)), array.array("b")],
        "text": "ж" * MB,
    }
    shelf.save(before)
    after = shelf.load()
    assert after == before
    assert list(map(type, after.values())) == list(map(type, before.values()))


def test_repeated_text_is_not_multiplied(shelf):
    words = [f"word {n}" for n in range(5000)]
    shelf.save({"column": np.array(words * 10, dtype=object), "rows": [[w, []] for w in words]})
    after = shelf.load()
    assert len({*map(id, after["column"]), *(id(row[0]) for row in after["rows"])}) == 5000


def test_what_cells_defined(shelf):
    before = cell("""
import dataclasses, enum, functools, os.path as paths
from collections import namedtuple
from math import sqrt
SCALE = 2
Point = namedtuple("Point", "x y")
class Colour(enum.Enum):
    RED = 1
    def __init__(self, code): self.label = f"colour {code}"
class Base:
    __slots__ = ("tag",)
    def size(self): return SCALE
@dataclasses.dataclass
class Box(Base):
    items: list = dataclasses.field(default_factory=list)
    def size(self): return super().size() * len(self.items)
    @functools.cached_property
    def first(self): return self.items[0]
@functools.lru_cache(maxsize=5)
def fib(n: int = 3): return n if n < 2 else fib(n - 1) + fib(n - 2)
def counter():
    count = 0
    def add():
        nonlocal count
        count += 1
        return add
    return add, lambda: count
pair = counter()
box = Box([Point(1, 2), Colour.RED])
box.tag = box
weak = __import__('weakref').WeakSet(nodes := [lambda: 0])
""")
    shelf.save(before)
    # As in a new kernel, where cloudpickle doesn't know the classes yet.
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
    after = shelf.load()
    after["SCALE"] = 10
    box, (add, count) = after["box"], after["pair"]
    assert type(box) is after["Box"] and box.tag is box and box.size() == 20
    assert type(box.first) is after["Point"] and box.items[1] is after["Colour"].RED
    assert (after["fib"](), after["fib"].cache_info().maxsize, after["sqrt"](4)) == (2, 5, 2)
    assert add() is add and (count(), before["pair"][1]()) == (1, 0)
    assert after["paths"] is before["paths"] and list(after["weak"]) == after["nodes"]
    assert after["Colour"].RED.label == "colour 1"
    assert dataclasses.make_dataclass("Crate", [], bases=(after["Box"],))().items == []
    after["Box"].size = 5
    assert shelf.load()["Box"].size == 5

    shelf.index.python = "3.0"
    with pytest.raises(Unloadable, match=r"code for Python 3\.0"):
        shelf.load()


def test_arrays_of_every_layout(shelf):
    grid = np.arange(200_000.0).reshape(500, 400)
    objects = np.empty((2, 3), object)
    objects[:] = "a"
    objects[0, 1] = [1, 2]
    before = {
        "c": grid.copy(),
        "fortran": np.asfortranarray(grid),
        "strided": grid[::2, ::-3],
        "stretched": np.broadcast_to(np.arange(3), (1000, 3)),
        "dates": np.arange(5).astype("M8[s]"),
        "records": np.array([(1, "a")], dtype="i4, U2"),
        "records_with_objects": np.array([(1, "a")], dtype="i4, O"),
        "scalar": np.array(3.0),
        "empty": np.zeros((0, 3)),
        "objects": objects.T,
        "masked": np.ma.masked_less(np.arange(4), 2),
        "swapped": np.arange(4, dtype=">i2"),
    }
    shelf.save(before)
    for name, got in shelf.load().items():
        want = before[name]
        assert (type(got), got.dtype, got.shape) == (type(want), want.dtype, want.shape)
        assert got.tolist() == want.tolist() and got.flags.writeable == want.flags.writeable
        assert got.flags.f_contiguous or not want.flags.f_contiguous
        assert not shelf.facts(name).needs


def test_a_view_of_a_variable_and_a_mapped_file_stay_what_they_were(shelf, tmp_path):
    whole = np.asfortranarray(np.random.default_rng(0).random((1000, 50)))
    mapped = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", "f8", (MB,))
    mapped[:] = 1
    shelf.save({"whole": whole, "part": whole[:10:-1, 3], "mapped": mapped, "end": mapped[-5:]})
    assert max(shelf.facts(name).size for name in ("part", "mapped", "end")) < 2000
    after = shelf.load()
    assert np.array_equal(after["part"], whole[:10:-1, 3])
    after["part"][0] = after["end"][-1] = 7
    assert after["whole"][-1, 3] == mapped[-1] == 7


def test_views_of_every_layout_have_their_values_and_take_no_space(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(60):
        shape = rng.choice([1, 2, 5], 3)
        whole = np.arange(shape.prod()).reshape(shape).transpose(rng.permutation(3))
        whole = whole.copy("K") if rng.random() < 0.5 else whole
        part = whole[tuple(slice(None, None, rng.choice([-2, 1])) for _ in shape)].T
        (shelf := Shelf(tmp_path)).save({"whole": whole, "part": part})
        after = shelf.load()
        assert np.array_equal(after["whole"], whole) and np.array_equal(after["part"], part)
        assert np.shares_memory(after["whole"], after["part"]), (whole.strides, part.strides)
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(1000), 200)
    (shelf := Shelf(tmp_path)).save({"windows": windows})
    assert np.array_equal(got := shelf.load()["windows"], windows) and not got.flags.writeable
    assert shelf.facts("windows").size < 10_000


def frame(rows):
    n = np.arange(rows)
    text = pd.Series([f"ж{i}" for i in range(rows)], dtype=object)
    return pd.DataFrame(
        {
            "number": n * 1.5,
            "object": text,
            "arrow": pd.concat(
                [text[:9].astype("string[pyarrow]"), text[9:].astype("string[pyarrow]")]
            ),
            "python": text.astype("string[python]"),
            "category": pd.Categorical(n % 3),
            "nullable": pd.array(n, "Int64"),
            "when": pd.to_datetime(n, unit="s", utc=True),
        }
    ).set_index(["category", "when"], drop=False)


def test_frames_are_equal_and_a_write_to_one_reaches_no_other(shelf):
    df, base = frame(20_000), np.zeros((10, 2))
    df.attrs["source"] = "a test"
    before = {
        "base": base,
        "df": df,
        "head": df.head(),
        "other": frame(10),
        "same": df.copy(deep=False),
        "over": pd.DataFrame(base, copy=False),
        "groups": df.groupby("number"),
        "table": pa.table({"a": np.arange(MB)}).slice(5, 10),
    }
    shelf.save(before)
    after = shelf.load()
    for name in ("df", "head", "same", "over"):
        pd.testing.assert_frame_equal(after[name], before[name], check_exact=True)
    assert after["df"].attrs == df.attrs and after["groups"].obj is after["df"]
    assert after["table"].equals(before["table"]) and shelf.facts("table").size < 3000
    assert not shelf.facts("other").needs
    after["same"].iloc[0, 0] = after["over"].iloc[0, 0] = -1
    assert after["df"].iloc[0, 0] == after["base"][0, 0] == 0


def test_polars(shelf):
    pl = pytest.importorskip("polars")
    number = pl.when(pl.col("n") % 7 > 0).then("n")
    text = number.cast(pl.String) + " and a long tail"
    df = pl.DataFrame({"n": range(70_000)}).with_columns(
        number.alias(""),
        text=text,
        flag=number % 2 > 0,
        small=(number % 100).cast(pl.UInt8),
        kind=text.cast(pl.Categorical),
        level=(number % 2).cast(pl.String).cast(pl.Enum(["1", "0", "2"])),
        when=number.cast(pl.Datetime("ns", "Europe/Paris")),
        day=number.cast(pl.Date),
        price=number.cast(pl.Decimal(12, 2)),
        pair=pl.concat_list("n", number),
        fixed=pl.concat_list("n", "n").list.to_array(2),
        record=pl.struct(text.alias("a"), (number % 3).cast(pl.String).cast(pl.Categorical)),
        nothing=None,
        huge=pl.col("n").cast(pl.Int128),
    )
    before = {
        "df": df,
        "slices": pl.concat([df[3:20], df[-5:]], rechunk=False),
        "empty": df.clear(),
        "some": df.select("n", "text"),
        "column": df["text"][11:],
    }
    shelf.save(before)
    for name, got in shelf.load().items():
        assert type(got) is type(before[name])
        polars_testing = pytest.importorskip("polars.testing")
        polars_testing.assert_frame_equal(pl.DataFrame(got), pl.DataFrame(before[name]))
    assert shelf.facts("some").size < 2000


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_torch_model_and_its_optimizer(shelf):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(400, 400)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    rows = list(torch.ones(50, 10_000).bfloat16())
    shelf.save({"model": model, "optimizer": optimizer, "rows": rows})
    after = shelf.load()
    assert torch.equal(after["model"].weight, model.weight)
    assert torch.equal(after["rows"][-1], rows[-1]) and shelf.facts("rows").size < 1.1 * MB
    assert after["optimizer"].param_groups[0]["params"][0] is after["model"].weight


def test_images_of_every_mode_and_from_files(shelf, tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (701, 333, 3), np.uint8))
    modes = "1", "L", "LA", "P", "I", "F", "RGB", "RGBA", "CMYK"
    before = {mode: noise.convert(mode) for mode in modes}
    before["16 bits"], before["empty"] = before["I"].convert("I;16"), Image.new("RGB", (0, 5))
    for ending in "png", "jpg", "tiff", "bmp":
        noise.save(tmp_path / f"noise.{ending}")
        before[ending] = Image.open(tmp_path / f"noise.{ending}")
    shelf.save({**before, "twice": [noise, noise]})
    after = shelf.load()
    for name, image in before.items():
        assert after[name] == image, name
    assert after["png"].filename == before["png"].filename
    assert after["twice"][0] is after["twice"][1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: frame(150_000).reset_index(drop=True),
        lambda: np.ones((3000, 2000))[:, ::2],
        lambda: np.arange(3 * MB).astype("M8[s]"),
        lambda: [f"ж{n}" * 20 for n in range(100_000)],
        lambda: [{"n": n, "tags": [n]} for n in range(15_000)],
        lambda: "ж" * (20 * MB),
        lambda: Image.new("RGB", (3000, 2000), "teal"),
    ],
    ids=["frame", "strided", "dates", "texts", "records", "one text", "image"],
)
def test_saving_takes_almost_no_memory(tmp_path, make):
    value, pickler = make(), Pickler({}, Memo(str(tmp_path / "memo")))
    pickler.dump(frame(10), len)  # Its imports don't count.
    in_arrow = pa.total_allocated_bytes()
    most_in_arrow = [0]
    tracemalloc.start()
    try:
        pickler.dump(value, lambda _: most_in_arrow.append(pa.total_allocated_bytes()))
        assert tracemalloc.get_traced_memory()[1] < 1.5 * MB
    finally:
        tracemalloc.stop()
    assert max(most_in_arrow) - in_arrow < MB


def test_a_damaged_file_is_not_unpickled(shelf, tmp_path):
    class Loud:
        def __reduce__(self):
            return sys.exit, ("It was unpickled.",)

    shelf.save({"loud": [Loud(), b"x" * 100]})
    path = tmp_path / "1.pickle"
    path.write_bytes(path.read_bytes().replace(b"xx", b"xy"))
    with pytest.raises(Unloadable, match="damaged"):
        shelf.load()
