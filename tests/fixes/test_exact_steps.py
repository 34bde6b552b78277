"""Rewrites of steps in memory that keep the result."""

import pytest

from memguard.fixes.rewrites import allocate_once, copied_slice, floored_time, free_first

LOG = """
rng = np.random.default_rng(0)
seconds = rng.integers(1_700_000_000, 1_700_100_000, 20_000)
seconds[77] = 1_680_000_000
log = pd.DataFrame({'time': pd.to_datetime(seconds, unit='s'), 'temp': rng.normal(size=20_000)})
log['hits'] = rng.integers(0, 9, 20_000)
log.loc[::11, 'temp'] = np.nan
timed = log.set_index('time')
berlin = timed.tz_localize('UTC').tz_convert('Europe/Berlin')
"""
IMAGES = """
def image(n):
    return np.full((24, 24, 3), n % 251, 'uint8')
ids = list(range(3000))
"""


DROPPED_BINS = [
    "out = log.set_index('time')['temp'].resample('1min').mean().dropna()",
    "out = timed.resample('30s').agg(['mean', 'count']).dropna()",
    "out = log.resample('2min', on='time').temp.first().dropna()",
    "out = timed['hits'].resample('1min').max().dropna()",
    "out = log.groupby(pd.Grouper(key='time', freq='1min'))['temp'].last().dropna()",
    "out = log.groupby([pd.Grouper(key='time', freq='30s')]).mean().dropna()",
    "step = '2min'\nout = timed.groupby(by=pd.Grouper(freq=step)).hits.min().dropna()",
]


@pytest.mark.parametrize("cell", DROPPED_BINS)
def test_empty_bins_that_get_dropped_are_never_made(notebook, cell):
    notebook.setup = LOG
    assert ".floor(" in notebook.assert_exact(floored_time.propose, cell)


def test_empty_bins_that_would_stay_are_mentioned(notebook):
    notebook.setup = LOG
    cell = "out = timed['hits'].resample('1min').size()"
    made = notebook.rewritten(floored_time.propose, cell)
    assert made.changes == "bins with no rows are left out"
    wanted = notebook.outcome(cell)[0]["out"]
    assert notebook.outcome(made.code)[0]["out"].equals(wanted[wanted > 0])


@pytest.mark.parametrize(
    "cell",
    [
        "X = np.array([image(n) for n in ids])",
        "X = np.vstack([image(n).ravel() for n in ids if n % 3]) / 255",
        "X = [image(n) for n in ids]\nX = np.concatenate(X)",
        "X, y = [], []\nfor n in ids:\n    if n % 7:\n        X.append(image(n))\n"
        "        y.append(n)\nX = np.array(X, dtype='float32')",
    ],
)
def test_a_stack_is_filled_without_its_list(notebook, cell):
    notebook.setup = IMAGES
    assert "frombuffer" in notebook.assert_exact(allocate_once.propose, cell)


def test_a_late_item_of_a_wider_type_widens_the_earlier_ones(notebook):
    notebook.setup, cell = IMAGES, "X = np.array([image(n) for n in ids])"
    made = notebook.rewritten(allocate_once.propose, cell)
    notebook.setup += "def image(n):\n    return np.full((24, 24, 3), 0.5 if n == 2000 else n)"
    notebook.assert_same(cell, made.code)


def test_a_late_number_that_the_given_type_cannot_hold_is_still_an_error(notebook):
    notebook.setup = "def row(n):\n    return [n % 200] * 500"
    cell = "X = np.array([row(n) for n in range(3000)], dtype='uint8')"
    made = notebook.rewritten(allocate_once.propose, cell)
    notebook.setup = "def row(n):\n    return [n] * 500"
    with pytest.raises(OverflowError):
        notebook.outcome(made.code)


@pytest.mark.parametrize(
    "cell",
    [
        "df = pd.read_csv('trips.csv').head(500)",
        "order = np.argsort(big, axis=1)\norder = order[:, :3]",
    ],
)
def test_a_slice_of_a_dropped_parent_is_copied(notebook, cell):
    notebook.setup = "big = np.random.default_rng(0).random((30_000, 20))"
    assert notebook.assert_exact(copied_slice.propose, cell).endswith(".copy()")


@pytest.mark.parametrize("cell", ["top = big[:100]\ntop[:] = 0", "a = big * 2\ntop = a[:100]"])
def test_a_view_of_a_living_parent_stays_a_view(notebook, cell):
    notebook.setup = "big = np.ones((30_000, 20))"
    assert not notebook.proposals(copied_slice.propose, cell)


def test_the_old_value_is_freed_before_a_rerun(notebook):
    notebook.setup = "df = pd.read_csv('trips.csv')"
    made = notebook.rewritten(free_first.propose, notebook.setup)
    assert made.changes == "the old `df` is gone if the cell fails"
    notebook.assert_same(notebook.setup, made.code)


@pytest.mark.parametrize(
    "cell", ["big = big * 2", "old = big\nbig = np.ones(10**6)", "big = twice()"]
)
def test_an_old_value_that_is_needed_stays(notebook, cell):
    notebook.setup = "big = np.ones(10**6)\ndef twice():\n    return big * 2"
    assert not notebook.proposals(free_first.propose, cell)


BINS_THAT_ARE_NOT_FLOORS = [
    "out = timed.resample('7min').mean().dropna()",
    "out = timed.resample('1min', closed='right').mean().dropna()",
    "out = berlin.resample('2min').mean().dropna()",
    "out = timed.resample('1min').mean().interpolate()",
    "out = timed.resample('1D').mean().dropna()",
    "out = timed.groupby(pd.Grouper(freq='1min', label='right')).mean().dropna()",
    "out = log.groupby(pd.Grouper(key='time', freq='1min'), as_index=False).mean().dropna()",
]
OTHER_STACKS = [
    "X = np.stack([image(n) for n in ids], axis=1)",
    "X = []\nfor n in ids:\n    a = image(n)\n    X.append(a)\n    a //= 2\nX = np.array(X)",
    "images = [image(n) for n in ids]\nX = np.array(images)\nfirst = images[0]",
]


@pytest.mark.parametrize("cell", [*BINS_THAT_ARE_NOT_FLOORS, *OTHER_STACKS])
def test_other_bins_and_stacks_are_left_alone(notebook, cell):
    is_stack = cell in OTHER_STACKS
    notebook.setup = IMAGES if is_stack else LOG
    assert not notebook.proposals((allocate_once if is_stack else floored_time).propose, cell)
