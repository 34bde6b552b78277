"""Which statements run under the address-space limit."""

import sys

import pytest

from memguard.watch import statements
from memguard.watch.shared_state import Refusable

ANY, REAL, NO = Refusable.AT_ANY_LIMIT, Refusable.AT_REAL_LIMIT, Refusable.NO

SETUP = """
import collections, dataclasses, functools, gc, json, logging, lzma, os, re, threading
import numpy as np, pandas as pd, pyarrow as pa, pyarrow.csv
from lzma import compress as squeeze
from numpy import zeros as blank
from numpy.linalg import solve
from pathlib import Path

@dataclasses.dataclass
class Row:
    size: int
    def grow(self): return [0] * self.size

class Packer:
    def pack(self, data): return lzma.compress(data)

def plain(n): return {i: str(i) for i in range(n)}
def indirect(data): return packer.pack(data)
def closure(f): return lambda: f(b"")

row, packer, array, frame = Row(5), Packer(), np.ones(3), pd.DataFrame({"a": [1]})
hidden, lazy, bound = closure(squeeze), map(squeeze, []), functools.partial(squeeze)
steps, records = {"last": [squeeze]}, [{"id": n, "tags": [n]} for n in range(1000)]
objects, counts = np.array([lzma.LZMACompressor()]), collections.Counter("abc")
"""

CASES = {
    "x = [0] * 10**9": ANY,
    "packer = plain(10**8)": ANY,
    "x = row.grow(), Row(7)": ANY,
    "x = [r['tags'] * 9 for r in records], counts.most_common()": ANY,
    "with open(os.path.join('a', 'b')) as f: x = json.loads(f.read())": ANY,
    "x = re.findall('a', Path('f').read_text())": ANY,
    "x = np.sqrt(np.ones(9) * array).tolist()": ANY,
    "x = array @ array": ANY,
    "logging.info('a'); x = json.dumps(records).encode(); gc.collect()": ANY,
    "x = np.unique(array)": REAL,
    "x = pa.repeat(1, 10**9)": REAL,
    # These reserve more than they fill.
    "x = np.zeros(10**9)": NO,
    "x = blank(10**9)": NO,
    "x = bytes(10**9)": NO,
    "x = open('f', 'rb').read(2**30)": NO,
    "x = open('f', 'rb', buffering=2**30)": NO,
    "threading.Thread(target=plain).start()": NO,
    # These crash when they are refused.
    "x = frame['a'][5]": NO,
    "x = frame.merge(frame)": NO,
    "x = frame.astype('category')": NO,
    "x = pa.csv.read_csv('f')": NO,
    "x = solve(array, array)": NO,
    # Unlisted code, however it is reached.
    "x = indirect(b'')": NO,
    "x = hidden()": NO,
    "x = list(lazy)": NO,
    "x = bound(b'')": NO,
    "x = steps['last'][0](b'')": NO,
    "x = objects[0].compress(b'')": NO,
    "x = eval('squeeze')(b'')": NO,
    "import ctypes": NO,
    "os.system('true')": NO,
}


@pytest.fixture(scope="module")
def examine():
    variables = {"__name__": "__main__"}
    exec(compile(SETUP, "<setup>", "exec"), variables)
    return lambda code, **more: statements.examine(
        compile(code, "<cell>", "exec"), variables | more
    )


@pytest.mark.parametrize(("code", "refusable"), CASES.items(), ids=CASES)
def test_a_statement_is_refused_memory_only_if_all_its_code_is_listed(examine, code, refusable):
    assert examine(code).refusable is refusable


@pytest.mark.parametrize(
    "clause",
    [
        "except:",
        "except Exception:",
        "except (KeyError, Error):",
        "except KeyError: 0\n except:",
        "finally:",
    ],
)
def test_a_handler_that_could_hide_a_refusal_is_seen(examine, clause):
    assert examine(f"def f():\n try: g()\n {clause} return").catches


def test_a_handler_that_passes_a_refusal_on_needs_no_tracing(examine):
    assert not examine("with open('f') as f: g()").catches
    if sys.version_info >= (3, 11):
        assert not examine("try: g()\nexcept KeyError: 0\nexcept ValueError as e: 0").catches


def test_none_of_the_users_code_is_run(examine):
    asked = []

    class Nosy(type):
        def __getattribute__(cls, name):
            asked.append(name)
            return super().__getattribute__(name)

    def spy(self, *arguments):
        asked.append(arguments)

    members = dict.fromkeys(["__getattribute__", "__iter__", "__len__", "__bool__"], spy)
    values = [Nosy("Lazy", bases, {"__module__": "__main__", **members}) for bases in ((), (list,))]
    values += [kind() for kind in values]
    asked.clear()
    examine("x = values", values=values)
    assert asked == []
