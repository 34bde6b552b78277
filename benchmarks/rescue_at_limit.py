"""Runs calls that can't be stopped in a kernel that is 70% full, and restores its variables.

    python benchmarks/rescue_at_limit.py [CASE ...]

Run it in a container or virtual machine with a memory limit of 0.6 to 1 GB, and see that the
system has killed nothing. It declines to run anywhere else.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from kernel import DIED, Kernel
from tables import header, megabytes, row

FULL, LARGEST_LIMIT = 0.7, 10**9
# Each has the setup, code that fills `size` more bytes, the runaway, and a value to compare.
CASES = {
    "polars": (
        "import polars as pl\nside = pl.DataFrame({'k': [0] * 9000, 'v': range(9000)})",
        "data = pl.select(a=pl.int_range(size // 16), b=pl.int_range(size // 16, 0, -1))",
        "pairs = side.join(side, on='k')",
        "[data.shape, data.sum().row(0), side.shape]",
    ),
    "lightgbm": (
        "import numpy as np, lightgbm as lgb\nrng = np.random.default_rng(0)\n"
        "X = rng.random((3000, 400))\n"
        "model = lgb.train({'verbose': -1}, lgb.Dataset(X[:200, :5], X[:200, 0]), 2)",
        "data = np.arange(size // 8)",
        "options = {'verbose': -1, 'num_leaves': 1000, 'min_data_in_leaf': 1}\n"
        "large = lgb.train(options, lgb.Dataset(X, X[:, 0]), 2)",
        "[int(data.sum()), X.sum(), model.predict(X[:3, :5]).tolist()]",
    ),
    "tokenizer": (
        "import numpy as np, pandas as pd\n"
        "from tokenizers import Tokenizer, models, pre_tokenizers\n"
        "tok = Tokenizer(models.WordLevel({'a': 0, 'b': 1}, unk_token='a'))\n"
        "tok.pre_tokenizer = pre_tokenizers.Whitespace()\ntok.enable_padding(length=512)\n"
        "texts = pd.Series([f'a b {n}' for n in range(30_000)], dtype=object)",
        "data = pd.DataFrame(np.arange(size // 80 * 10).reshape(-1, 10), copy=False)",
        "encoded = tok.encode_batch(texts.tolist())",
        "[data.shape, int(data.to_numpy().sum()), texts.iloc[-1], tok.encode('b').ids[0]]",
    ),
}


def try_case(name: str) -> bool:
    setup, fill, runaway, check = CASES[name]
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.run(f"%load_ext memguard\nimport memguard\n{setup}")
        limit, used = kernel.value("[memguard.budget().limit, memguard.budget().used]")
        if limit > LARGEST_LIMIT:
            sys.exit(f"The limit here is {megabytes(limit)} MB, which this would fill.")
        kernel.run(f"size = {max(round(limit * FULL) - used, 10**6)}\n{fill}")
        used, before = kernel.value("memguard.budget().used"), kernel.value(check)
        ending = kernel.run(f"%%memguard --force --rehearse 0\n{runaway}", may_fail=True)
        if ending == DIED:
            kernel.restart()
            print(kernel.card("%load_ext memguard\n%memguard restore"), file=sys.stderr)
        is_same = kernel.run(f"print(__import__('json').dumps({check}))", may_fail=True)[0] == "["
        is_same = is_same and kernel.value(check) == before
    words = {DIED: "rescued", "MemoryLimitError": "stopped"}
    row(name, megabytes(limit), f"{used / limit:.0%}", words.get(ending, ending), is_same)
    return is_same and ending in words


if __name__ == "__main__":
    header("Call", "Limit, MB", "Full", "Ending", "Variables are the same")
    sys.exit(not all([try_case(name) for name in sys.argv[1:] or CASES]))  # noqa: C419
