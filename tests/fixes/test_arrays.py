"""Rewrites of NumPy code: windows, the thin SVD, copied slices and images as bytes."""

import numpy as np
import pytest

from memguard.fixes.rewrites import byte_images, copied_slice, thin_svd, windows

SERIES = """
rng = np.random.default_rng(0)
values, signal, cube = rng.random((3000, 4)), rng.random(3000), rng.random((3000, 2, 3))
frame, n = pd.DataFrame(values), 24

def sequences(table, history):
    xs, ys = [], []
    for i in range(0, len(table), 96):
        end = i + history
        if end > len(table) - 1:
            break
        x, y = table[i:end], table[end, 0]
        xs.append(x)
        ys.append(y)
    return np.array(xs), np.array(ys)

def look_back(table, steps):
    xs, ys = [], []
    for i in range(len(table) - steps - 1):
        a = table[i:(i + steps), 0]
        xs.append(a)
        ys.append(table[i + steps, 0])
    return np.array(xs), np.array(ys)
"""
IMAGES = """
rng = np.random.default_rng(0)
raw = rng.integers(0, 256, (20, 24, 24, 3), dtype="uint8")
"""


@pytest.mark.parametrize(
    "cell",
    [
        "X, y = sequences(values, 24)",
        "X, y = sequences(values, 23)",
        "X, y = look_back(values[:1100], 24)",
        "X = np.array([signal[i : i + n] for i in range(0, len(signal) - n + 1, 96)], dtype='f4')",
        "X = np.stack([cube[i - n : i] for i in range(100, 200, 7)])",
        "X, y = [], []\nfor i in range(0, len(frame) - n - 12, 99):\n    end = i + n\n"
        "    X.append(frame.iloc[i:end, 1:].values)\n    y.append(values[end : end + 12])\n"
        "X, y = np.array(X), np.array(y)",
    ],
)
def test_windows_become_a_view(notebook, cell):
    notebook.setup = SERIES
    made = notebook.rewritten(windows.propose, cell)
    assert "read-only view" in made.changes and "sliding_window_view(" in made.code
    notebook.assert_same(cell, made.code)


@pytest.mark.parametrize(
    "cell",
    [
        "X = []\nfor i in range(20):\n    if signal[i] > 0.9:\n        break\n"
        "    X.append(signal[i : i + n])\nX = np.array(X)",
        "X = np.array([signal[2 * i : 2 * i + n] for i in range(20)])",
        "X = np.array([signal[i : i + n] for i in range(20) if i % 3])",
        "X = np.array([signal[i : i + n] - signal[i] for i in range(20)])",
        "X = np.array([values[i : i + n, i % 4] for i in range(20)])",
        "X = np.array([signal[i : i + n] for i in range(20)])\nsignal[:] = 0",
        "X = []\nfor i in range(20):\n    X.append(signal[i : i + n])\nn = 3\nX = np.array(X)",
    ],
)
def test_windows_that_a_view_would_change_stay_copies(notebook, cell):
    notebook.setup = SERIES
    assert not notebook.proposals(windows.propose, cell)


def test_a_cell_that_writes_to_its_windows_gets_no_view(notebook):
    notebook.setup = SERIES
    cell = "X = np.array([signal[i : i + n] for i in range(20)])\n"
    for write in ("X[5] = 0", "X -= 1", "np.random.shuffle(X)"):
        assert not notebook.proposals(windows.propose, cell + write)


def test_the_thin_svd_has_the_same_leading_vectors(notebook):
    notebook.setup = "tall = np.random.default_rng(0).random((1100, 4))"
    cell = "U, s, Vt = np.linalg.svd(tall)\nscores = U[:, :2] * s[:2]"
    made = notebook.rewritten(thin_svd.propose, cell)
    assert made.changes.startswith("U has only its first 4 columns")
    wanted, got = (notebook.outcome(code)[0]["scores"] for code in (cell, made.code))
    np.testing.assert_allclose(abs(got), abs(wanted), atol=1e-9)
    for null_space in ("U[:, 4:]", "U[:, -1]", "U @ U.T", "U.shape[1] + 1"):
        assert not notebook.proposals(thin_svd.propose, f"{cell}\nrest = {null_space}")


@pytest.mark.parametrize(
    "cell",
    [
        "top = [(k, np.argsort(big[:, k])[::-1][:10]) for k in range(5)]",
        "def load(k):\n    return np.full((20, 20), k)\ntop = [load(k)[:2, -1] for k in range(5)]",
    ],
)
def test_each_slice_in_a_comprehension_is_copied(notebook, cell):
    notebook.setup = "big = np.random.default_rng(0).random((30_000, 5))"
    assert "].copy()" in notebook.assert_exact(copied_slice.propose, cell)


def test_a_slice_of_what_a_function_hands_on_stays_a_view(notebook):
    notebook.setup = "big = np.ones((30_000, 5))\ndef get():\n    return big"
    assert not notebook.proposals(copied_slice.propose, "top = [get()[:2, :] for k in range(5)]")


@pytest.mark.parametrize(
    ("cell", "scale"),
    [
        ("X = np.zeros((4000, 24, 24, 3))\nfor i in range(9):\n    X[i] = raw[i]", 1),
        ("X = np.array([image for image in raw], dtype='float32') / 255.0", 255),
        ("X = np.stack(list(raw))\nX = X.astype(float) / 255\nX = X.reshape(len(X), -1)", 255),
    ],
)
def test_images_stay_bytes(notebook, cell, scale):
    notebook.setup = IMAGES
    made = notebook.rewritten(byte_images.propose, cell)
    assert ("0 to 255" in made.changes) == (scale == 255)
    wanted, got = (notebook.outcome(code)[0]["X"] for code in (cell, made.code))
    assert got.dtype == np.uint8
    np.testing.assert_allclose(got[:20] / scale, wanted[:20], rtol=1e-6)


@pytest.mark.parametrize(
    "cell",
    [
        "X = np.zeros((4000, 24, 24, 3))\nfor i in range(9):\n    X[i] = raw[i] / 2",
        "X = np.stack(list(raw)).astype(float)\nsteps = X[1:] - X[:-1]",
        "X = np.stack(list(raw)) / 255\nmean = X.mean()",
        "raw = raw / 255",
    ],
)
def test_images_that_are_computed_with_are_not_kept_as_bytes(notebook, cell):
    notebook.setup = IMAGES
    assert not notebook.proposals(byte_images.propose, cell)
