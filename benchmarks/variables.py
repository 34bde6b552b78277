"""What `%memguard vars` says that deleting a variable frees, against what it does free. Linux only.

    python benchmarks/variables.py [--gigabytes N]

Each variable is made and deleted in a real kernel that also holds 1,000 small ones and a frame of
N GB (5), and again in a fresh kernel, whose heap no earlier case has left holes in.
Memory is read from outside, once the allocators have given back what they can. Errors on
figures under 20 MB count against 20 MB.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from kernel import Kernel

MB = 10**6
FLOOR = 20 * MB
SETUP = """
%load_ext memguard
import numpy as np, pandas as pd, pyarrow as pa, pyarrow.feather
rng = np.random.default_rng(0)
def texts(count):
    return np.array([f"customer {n:09} of the northern region" for n in range(count)], object)
def frame_of(values):
    return pd.DataFrame({"text": pd.Series(values, dtype=object), "n": np.arange(len(values))})
def said(name):
    from memguard.notebook.variables import take_inventory
    found = take_inventory(get_ipython(), None, probe=False).variables
    return next(variable.own for variable in found if name in variable.names)
"""
CROWD = """
for n in range(1000):
    kinds = [n * 1.5, f"text {n}", list(range(n)), {"n": n}, np.ones(n), pd.DataFrame({"a": [n]})]
    globals()[f"small_{n}"] = kinds[n %% 6]
del kinds
big = pd.DataFrame(np.ones((%d, 50)), copy=False)
"""
# What it is, how to make it, and the variable. They are deleted in this order.
CASES = [
    ("an array", "array = rng.random(10_000_000)", "array"),
    ("zeros, a quarter filled", "zeros = np.zeros(20_000_000); zeros[:5_000_000] = 1", "zeros"),
    ("an array that has a view", "whole = np.ones(10_000_000); part = whole[:10]", "whole"),
    ("the view that pins it", "", "part"),
    ("a mapped file", "np.save('a', np.ones(10**7)); mapped = np.load('a.npy', 'r')", "mapped"),
    ("a frame with 50 distinct strings", "few = frame_of(rng.choice(texts(50), 3_000_000))", "few"),
    ("each string in 5 rows", "some = frame_of(rng.choice(texts(400_000), 2_000_000))", "some"),
    ("a frame that has a copy", "first = frame_of(texts(600_000)); copy = first.copy()", "first"),
    ("that copy", "", "copy"),
    (
        "a frame, half picked out",
        "rows = frame_of(texts(10**6)); half = rows[rows.n % 2 > 0]",
        "rows",
    ),
    ("that half", "", "half"),
    (
        "a frame that has a head()",
        "wide = pd.DataFrame(np.ones((10**6, 9))); top = wide[:5]",
        "wide",
    ),
    ("that head", "", "top"),
    (
        "a frame of Arrow strings",
        "strings = frame_of(texts(10**6)).astype('string[pyarrow]')",
        "strings",
    ),
    ("a list of floats", "floats = rng.random(2_000_000).tolist()", "floats"),
    (
        "a list of dicts",
        "dicts = [{'id': n, 'name': f'n{n}', 'tags': [n]} for n in range(200_000)]",
        "dicts",
    ),
    ("a list of arrays", "arrays = [np.ones(rng.integers(10_000)) for _ in range(3000)]", "arrays"),
    ("one array 1,000 times", "same = [np.ones(5_000_000)] * 1000", "same"),
    ("a dict of strings", "lookup = {str(n): n * 1.5 for n in range(600_000)}", "lookup"),
    ("an Arrow table", "table = pa.table({'a': texts(10**6), 'b': rng.random(10**6)})", "table"),
    ("a table that has a slice", "long = pa.table({'a': np.ones(10**7)}); bit = long[:9]", "long"),
    ("that slice", "", "bit"),
    ("a table over an array", "base = np.ones(10**7); over = pa.table({'a': base})", "over"),
    (
        "a table in 500 chunks",
        "chunked = pa.concat_tables(pa.table({'a': rng.random(20_000)}) for _ in range(500))",
        "chunked",
    ),
    (
        "a mapped Arrow file",
        "pa.feather.write_feather(pa.table({'a': np.ones(10**7)}), 'f', 'uncompressed')\n"
        "feather = pa.feather.read_table('f', memory_map=True)",
        "feather",
    ),
]


def seconds(kernel: Kernel) -> float:
    began = time.perf_counter()
    kernel.run("%memguard vars")
    return time.perf_counter() - began


def said_and_freed(kernel: Kernel, code: str, name: str) -> str:
    kernel.run(code or "pass")
    said = kernel.value(f"said({name!r})")
    kernel.run("%memguard free")
    before = kernel.used()
    kernel.run(f"del {name}\n%memguard free")
    freed = before - kernel.used()
    return f"{said / MB:.0f} | {freed / MB:.0f} | {(said - freed) / max(freed, FLOOR):+.0%}"


def in_fresh_kernels(folder: Path) -> Iterator[str]:
    """A case with no code of its own goes on in the kernel of the one before."""
    with ExitStack() as kernels:
        for _, code, name in CASES:
            if code:
                kernels.close()
                kernel = kernels.enter_context(Kernel(folder))
                kernel.run(SETUP)
            yield said_and_freed(kernel, code, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5)
    rows = int(parser.parse_args().gigabytes * 1e9 / 400)
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        fresh = list(in_fresh_kernels(Path(folder)))
        kernel.run(SETUP + CROWD % rows)
        print("| Variable | Said MB | Freed MB | Error | Fresh kernel: said | Freed | Error |")
        print("|---|---|---|---|---|---|---|")
        for (title, code, name), alone in zip(CASES, fresh, strict=True):
            print(f"| {title} | {said_and_freed(kernel, code, name)} | {alone} |", flush=True)
        print(f"\n`%memguard vars` took {seconds(kernel):.2f} s,", end=" ")
        kernel.run("\n".join(code for _, code, _ in CASES))
        print(f"and {seconds(kernel):.2f} s with all of the variables above as well.")


if __name__ == "__main__":
    main()
