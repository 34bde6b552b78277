"""An ordinary analysis gives the same outputs with `%memguard on` as without, and no alarm."""

import re

import pytest
from kernels import Kernel

INTERRUPTED = "import time\nprint('waiting', flush=True)\ntime.sleep(60)"
CELLS = [
    "%matplotlib inline\nimport asyncio, json, mmap, os, random, subprocess, threading, warnings\n"
    "import matplotlib.pyplot as plt, numpy as np, pandas as pd, ipywidgets",
    "from os import system\nfrom mmap import mmap as Map\nrandom.seed(1); np.random.seed(1)",
    "rows = 200_000\nsales = pd.DataFrame({'store': np.random.randint(0, 300, rows),"
    " 'units': np.random.poisson(4, rows),"
    " 'day': pd.Timestamp('2024') + pd.to_timedelta(np.random.randint(0, 365, rows), 'D')})",
    "stores = pd.DataFrame({'store': range(300), 'town': [f't{n % 20}' for n in range(300)]})",
    "sales.head()",
    "_.shape, Out[len(In) - 2].shape",
    "sales.describe();",
    "sales.to_csv('sales.csv', index=False); sales.to_parquet('sales.parquet')",
    "!wc -l sales.csv",
    "lines = %sx head -2 sales.csv\nlines",
    "%%time\njoined = pd.read_parquet('sales.parquet').merge(stores, on='store')\njoined.shape",
    "numbers = iter(range(10))\nlog = []",
    "# rehearsed, and nothing may happen twice\nlog.append(next(numbers))\n"
    "with open('log.txt', 'a') as file:\n    file.write('once')\n"
    "table = joined.pivot_table(index='day', columns='town', values='units', aggfunc='sum')\n"
    "print(log, random.random(), np.random.rand(), open('log.txt').read())",
    "table.resample('MS').sum().iloc[:, :3].plot(title='By month')\nplt.show()",
    "%%capture caught\nprint('quiet')\ndisplay(pd.get_dummies(joined['town']).sum())",
    "caught.show()",
    "slider = ipywidgets.IntSlider(3)\nslider.observe(lambda c: print(c.new), 'value')\nslider",
    "slider.value = 7",
    "out = ipywidgets.Output()\nwith out:\n    print('inside')",
    "def ratio(a):\n    return a / 0\n\nratio(1)",
    "%tb",
    "sales['missing']",
    "\n\nx = (",
    "%nonsense",
    "warnings.warn('careful')",
    "raise MemoryError('my own')",
    INTERRUPTED,
    "async def twice(n):\n    await asyncio.sleep(0.01)\n    return 2 * n\n"
    "await asyncio.gather(*map(twice, range(3)))",
    "task = asyncio.create_task(twice(21))",
    "await task",
    "go = threading.Event()\nthread = threading.Thread(target=lambda: log.append(go.wait()))\n"
    "thread.start()",
    "go.set(); thread.join(); log",
    "system('true'), isinstance(Map(-1, 10), mmap.mmap), subprocess.check_output(['echo', 'a'])",
    "import multiprocessing\nwith multiprocessing.Pool(2) as pool:\n"
    "    print(pool.map(abs, [-1, -2]))",
    "%%bash\necho from bash; ulimit -d",
    "%%writefile helper.py\nVALUE = 10**12",
    "%run helper.py\nVALUE",
    "%timeit -q -n1 -r1 sales.units.sum()",
    "from sklearn.linear_model import Ridge\n"
    "Ridge().fit(pd.get_dummies(joined['town']), joined['units']).coef_.round(3)",
    "from IPython.display import clear_output\nfor n in range(3):\n    clear_output(); print(n)",
    "get_ipython().run_cell('6 * 7').result",
    "import weakref\nalive = weakref.ref(joined)\ndel joined\nalive()",
    "len?",
    "sorted(name for name in globals() if not name.startswith('_'))",
    "%reset -f",
    "%who",
]
# Times, addresses, ids and the kernel's own folder.
VARYING = re.compile(
    r"(CPU times|Wall time).*|0x[0-9a-f]+|\b[0-9a-f]{32}\b|ipykernel_\d+|/(plain|guarded)\b"
)


def outputs(result):
    printed = [VARYING.sub("", text) for text in (result.stdout, result.stderr, result.traceback)]
    shown = result.contents("display_data", "update_display_data", "execute_result")
    # A slow forecast is shown while it lasts, and then taken back.
    emptied = [each["transient"] for each in shown if not any(each["data"].values())]
    shown = [each for each in shown if each.get("transient") not in emptied]
    bundles = [VARYING.sub("", repr(content["data"])) for content in shown]
    return (
        result.error,
        printed,
        bundles,
        result.reply.get("payload"),
        result.reply["execution_count"],
    )


@pytest.mark.slow
def test_it_is_as_without_memguard(tmp_path):
    runs = {}
    for name, first in [("plain", "pass"), ("guarded", "%load_ext memguard\n%memguard on")]:
        (tmp_path / name).mkdir()
        with Kernel(tmp_path / name) as kernel:
            kernel.must(first)
            runs[name] = [
                outputs(kernel.run(cell, interrupt_on="waiting" if cell is INTERRUPTED else None))
                for cell in CELLS
            ]
    for found in runs.values():  # An interrupt may land on either line.
        assert found.pop(CELLS.index(INTERRUPTED))[0] == "KeyboardInterrupt"
    assert [pair for pair in zip(*runs.values(), strict=True) if pair[0] != pair[1]] == []
