"""Lists, dicts and loops. The figures are CPython's sizes for the objects."""

import numpy as np
import pandas as pd
import pytest
from forecasts import assert_peak, forecast, notebook, unknown_steps

CELLS = [
    ("a = [0] * 10**8", 800),
    ("a = 'x' * 10**9", 1000),
    ("a = [[n, n, n, n, n, n, n, n] for n in range(900_000)]", 151),
    ("a = bytearray(10**9)", 1000),
    ("a = list(range(20_000_000))", 800),
    ("a = [i * 0.5 for i in range(20_000_000)]", 800),
    ("a = sorted(i * 0.5 for i in range(10**7))\nb = np.ones(10**8)", 1200),
    ("a = {str(i): i for i in range(5_000_000)}", 600),
    ("a = {i // 2 for i in range(20_000_000)}", 590),
    ("a = [[0] * 1000 for _ in range(100_000)]", 806),
    ("a = [i * j * 0.5 for i in range(5000) for j in range(4000)]", 800),
    ("a = []\nfor i in range(1000):\n    a.append(np.ones(100_000))", 800),
    ("a = []\nfor i in range(1000):\n    a.append(np.ones(100_000))\nb = np.stack(a)", 1600),
    ("a = []\nfor i in range(10**5):\n    a.append(np.ones(1000))\na = np.array(a)", 1612),
    ("a = {}\nfor i in range(10**6):\n    a[i] = bytes(700) + b'x'", 815),
    ("a = {}\nfor i in range(10**8):\n    a[i % 500] = i", 0),
    ("import collections\na = collections.deque(maxlen=500)\n"
     "for i in range(10**5):\n    a.append(np.ones(200_000))", 800),
    ("a = []\nfor i in range(10**5):\n    a.append(np.ones(10**7))\n    if i == 4: break", 400),
    ("import random\na = [random.random() for _ in range(20_000_000)]", 800),
    ("a = [str(i) * 120 for i in filter(lambda i: i % 2, range(10**6, 3 * 10**6))]", 900),
    ("import io\nfile = io.BytesIO()\nnp.save(file, np.ones(50_000_000))", 800),
    ("import io\nfile = io.BytesIO()\nfor i in range(20):\n    file.seek(0)\n"
     "    np.save(file, np.ones(50_000_000))", 800),
    ("total = 0\nfor i in range(10**9):\n    total += i", 0),
    ("total = sum(i * 0.5 for i in range(10**9))", 0),
    ("def f():\n    for i in range(10**5):\n        yield np.ones(1000)\na = list(f())", 812),
    ("a = []\nfor n in (i for i in range(10**5)):\n    a.append(bytes(8000) + b'x')", 805),
    ("a = [bytes(8000) + b'x' for n in map(str, (i for i in range(10**5)))]", 805),
    ("a, i = [], 0\nwhile i < 10:\n    a.append(np.ones(10**7))\n    i += 1", 800),
    ("a = np.ones(0)\nfor i in range(500):\n    a = np.append(a, np.ones(100_000))", 800),
]  # fmt: skip


@pytest.mark.parametrize(("code", "megabytes"), CELLS)
def test_a_long_loop_is_extended_from_its_first_rounds(code, megabytes):
    assert_peak(forecast(code, seconds=12), megabytes, within=0.15)


@pytest.fixture(scope="module")
def corpus():
    rng = np.random.default_rng(4)
    words = np.array([f"word{number}" for number in range(2000)], dtype=object)
    documents = words[rng.integers(0, 2000, (100_000, 40))].tolist()
    setup = "from collections import Counter\nfrom itertools import chain"
    return notebook(setup, documents=documents, users=rng.integers(0, 2000, 3_000_000).tolist())


@pytest.mark.parametrize(
    "keyed",
    [
        "{word.upper() for words in documents for word in words}",
        "{user: str(user) for user in users}",
        "set(word.upper() for words in documents for word in words)",
        "Counter(word.upper() for words in documents for word in words)",
        "Counter(chain.from_iterable(documents))",
        "dict(zip(users, users))",
    ],
)
def test_keys_that_repeat_are_kept_once(corpus, keyed):
    result = forecast(f"seen = {keyed}\nwide = np.ones((len(seen), 50_000))", corpus)
    assert result.steps[0].peak < 15e6
    assert_peak(result, 800, within=0.2)


@pytest.mark.parametrize(
    "keyed",
    ["{i // 2 for i in range(10**7)}", "set(n for i in range(5 * 10**6) for n in (i, i + 1))"],
)
def test_keys_that_repeat_only_next_to_each_other_keep_coming(keyed):
    result = forecast(f"seen = {keyed}\nb = 'x' * (len(seen) * 200)")
    assert result.steps[1].kept - result.steps[0].kept == pytest.approx(1e9, rel=0.05)


@pytest.mark.parametrize("keyed", ["{int(v) for v in row}", "dict((int(v), v) for v in row)"])
def test_a_comprehension_that_raises_keeps_nothing(keyed):
    rows = [["1", "2" if number % 10 else "n/a"] for number in range(300_000)]
    code = f"out = []\nfor row in rows:\n  try: out.append({keyed})\n  except ValueError: pass"
    assert forecast(code, notebook(rows=rows)).peak / 1e6 == pytest.approx(65, abs=30)


@pytest.mark.parametrize(
    "code",
    [
        "n = len(list(filter(lambda name: name.startswith('c199'), names))) - 11",
        "n = len(next(filter(lambda name: name == 'c19900', names))) + 94",
    ],
)
def test_a_search_goes_through_all_of_a_short_sequence(code):
    names = pd.DataFrame(np.ones((2, 20_000))).add_prefix("c")
    code = f"names = wide.columns\n{code}\na = np.ones((n, 10**6))"
    assert_peak(forecast(code, notebook(wide=names)), 800)


def test_a_filter_is_not_taken_for_keys_that_repeat():
    result = forecast("odd = {i: None for i in range(10**7) if i % 2}\nb = 'x' * (len(odd) * 200)")
    assert result.steps[1].kept - result.steps[0].kept == pytest.approx(1e9, rel=0.05)


def test_a_flattened_list_has_every_item(corpus):
    code = "flat = list(chain.from_iterable(documents))\nb = 'x' * (len(flat) * 200)"
    assert_peak(forecast(code, corpus), 840)


def test_the_pieces_of_json_text_are_not_all_held_at_once():
    rows = [{"id": number, "price": 1.5, "units": 2} for number in range(10**6, 2 * 10**6)]
    result = forecast("import json\ntext = json.dumps(rows)", notebook(rows=rows))
    assert result.kept / 1e6 == pytest.approx(43, rel=0.1)
    assert 43 <= result.peak / 1e6 < 110


def test_a_generator_that_is_cut_short_is_not_counted_twice():
    code = "a = [str(i) * 120 for i in (n for n in range(10**6, 3 * 10**6) if n % 2)]"
    assert_peak(forecast(code, seconds=0.5), 900, within=0.2)


def test_a_list_built_from_rows_lines_up_with_its_frame():
    namespace = notebook(frame=pd.DataFrame({"x": np.arange(2_000_000)}))
    code = """
    doubled = []
    for row in frame.itertuples():
        doubled.append(row.x * 2.0)
    frame["doubled"] = doubled
    wide = np.ones((len(doubled), 100))
    """
    assert_peak(forecast(code, namespace), 1600 + 100)


def test_the_boxed_values_of_iterrows_do_not_hide_what_the_loop_keeps():
    namespace = notebook(frame=pd.DataFrame({"x": np.arange(200_000), "y": 0.5, "name": "a"}))
    code = "out = []\nfor _, row in frame.iterrows():\n    out.append([row.x] * 500)"
    assert_peak(forecast(code, namespace), 820, within=0.15)


def test_a_dict_of_lists_gains_items_faster_than_keys(corpus):
    code = "seen = {}\nfor user in users:\n    seen.setdefault(user, []).append(None)"
    assert forecast(code, corpus).peak / 1e6 == pytest.approx(27, abs=20)


@pytest.mark.parametrize(
    ("kept", "megabytes"),
    [("np.outer(part.price, np.ones(100))", 800), ("np.ones(500_000)", 800)],
)
def test_the_first_groups_may_be_the_largest(kept, megabytes):
    sizes = np.round(170_000 / np.arange(1, 201)).astype(int)
    sales = pd.DataFrame({"item": np.repeat(np.arange(200), sizes), "price": 0.5})
    sales = sales.sample(frac=1, random_state=0, ignore_index=True)
    code = f"out = []\nfor _, part in sales.groupby('item'):\n    out.append({kept})"
    assert_peak(forecast(code, notebook(sales=sales)), megabytes, within=0.25)


def test_all_the_lines_of_a_file_at_once(tmp_path):
    (path := tmp_path / "lines.txt").write_text(("x" * 14 + "\n") * 3_000_000)
    assert_peak(forecast("lines = open(path).readlines()", notebook(path=path)), 216, within=0.2)


def test_a_loop_over_a_file_ends_where_the_file_does(tmp_path):
    path = tmp_path / "lines.txt"
    path.write_text("0123456789\n" * 2_000_000)
    code = """
    with open(path) as file:
        rows = [line * 40 for line in file]
    """
    assert_peak(forecast(code, notebook(path=path)), 2 * 504)


@pytest.mark.parametrize(
    "code",
    [
        "a = []\nwhile True:\n    a.append(1)",
        "import itertools\na = []\nfor i in itertools.count():\n    a.append(i)",
        "a = [big[:50_000] + 1]\nwhile a[-1].mean() < 1.5001 and len(a) < 9:\n"
        "    a.append(big[:500_000] * 0)",
    ],
)
def test_a_loop_with_no_known_end_is_unknown(code):
    result = forecast(code, notebook(big=np.zeros(10**6)), seconds=1.5)
    assert result.verdict == "unknown"
    assert "no known end" in unknown_steps(result)[0].basis


@pytest.mark.parametrize(
    "loop",
    [
        "while (datetime.now() - start).seconds < 5:\n{}    time.sleep(0.5)",
        "while True:\n{}    spent = time.time() - start.timestamp()\n    if spent > 9: break",
        "while not os.path.exists('no such file'):\n{}    time.sleep(1)",
    ],
)
def test_a_loop_that_waits_is_not_sized_by_the_rounds_that_a_rehearsal_fits_in(loop):
    setup = "import os, time\nfrom datetime import datetime\nstart, a = datetime.now(), []\n"
    result = forecast(setup + loop.format("    a.append(np.ones(10**6))\n"), notebook())
    assert result.verdict == "unknown" and result.peak < 30e6
    assert [step.line for step in unknown_steps(result)] == [4]


@pytest.mark.parametrize("head", ["for _ in range(10):", "while i < 10:"])
def test_a_line_that_only_waits_or_counts_is_not_given_the_loops_growth(head):
    body = "    a.append(np.ones(10**7))\n    time.sleep(1)\n    i += 1"
    result = forecast(f"import time\na, i = [], 0\n{head}\n{body}", notebook())
    assert_peak(result, 800)
    assert [step.line for step in result.steps if step.line > 3] == [4]


def test_a_counted_loop_that_times_itself_is_still_sized():
    body = "    a.append(np.ones(10**7))\n    i += 1\n    now = time.time()"
    result = forecast(f"import time\na, i = [], 0\nwhile i < int(1e1):\n{body}", notebook())
    assert_peak(result, 800)
    assert [step.line for step in result.steps if step.line > 3] == [4]
