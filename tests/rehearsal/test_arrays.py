"""NumPy cells, whose peaks follow from their shapes."""

import numpy as np
import pytest
from forecasts import MB, assert_kept, assert_peak, forecast, notebook


@pytest.fixture(scope="module")
def arrays():
    rng = np.random.default_rng(0)
    # A view of one row, so that the test itself doesn't hold 800 MB.
    big = np.broadcast_to(rng.random(100), (1_000_000, 100))
    return notebook(X=big, y=rng.random(1_000_000), v=rng.random(20_000), n=50_000_000)


CELLS = [
    ("a = np.ones((100_000, 1000))", 800),
    ("a = np.ones(n)", 400),
    ("a = np.full((10**4, 10**4), 1, dtype='float32')", 400),
    ("a = np.random.default_rng(0).normal(size=(n, 2))", 800),
    ("a = np.random.rand(10_000, 10_000)", 800),
    ("a = np.arange(n) * 2 + 1", 400),
    ("a = np.arange(n)\nb = a * 2 + 1", 800),
    ("a = np.linspace(0, 1, n)", 400),
    ("a = np.zeros((100_000, 1000))", 0),
    ("a = np.zeros((100_000, 1000))\na[:, 0] = 1", 800),
    ("a = np.zeros((100_000, 1000))\na[:25_000] = 1", 200),
    ("a = np.empty((100_000, 1000))\nfor i in range(len(a)):\n    a[i] = i", 800),
    ("a = np.zeros(n)\na += 1", 400),
    ("a = v[:, None] - v", 3200),
    ("a = np.outer(v, v)", 3200),
    ("a = (v[:, None] < v) & (v[:, None] > v / 2)", 800),
    ("a = np.indices((5000, 10_000))", 800),
    ("a = np.random.dirichlet(np.ones(100), 1_000_000)", 800),
    ("a = np.ones(n)\ncounts = np.histogram(a, 100)", 400),
    ("a = v.reshape(-1, 1) @ v.reshape(1, -1)", 3200),
    ("a = np.tile(v, (5000, 1))", 800),
    ("a = np.tile(np.arange(1000), 100_000)", 800),
    ("a = np.repeat(y, 100)", 800),
    ("a, b = np.meshgrid(np.arange(5000), np.arange(10_000))", 800),
    ("a = X.astype('float32')", 400),
    ("a = X.astype('float32') / 255.0", 800),
    ("a = X[y > 0.5]", 400),
    ("a = bytearray()\nfor i in range(200):\n    a += (y[y > 0.5] * i).tobytes()", 800),
    ("a = np.zeros((10**4, 10**4))\nnp.add(a, 1, out=a)", 800),
    ("a = np.triu_indices(10_000)", 900),
    ("a = np.array([y[i - 100 : i] for i in range(100, len(y))])", 950),
    ("a = np.array([y[i : i + 500] for i in range(len(y) - 500)])", 4150),
    ("a = X[:250_000].copy()", 200),
    ("a = X[-250_000:, :50] + 1", 100),
    ("a = X[: int(len(X) * 0.75)] * 2", 600),
    ("a = X[np.random.permutation(len(X))]", 808),
    ("a = X[np.random.randint(0, 1_000_000, 500_000)]", 404),
    ("a = np.hstack([X, X])", 1600),
    ("a = np.stack([y] * 100)", 800),
    ("a = np.ones((len(X), 2 * X.shape[1]))", 1600),
    ("a = np.ones(X.shape) if len(X) > 500_000 else None", 800),
    ("a = X[: min(len(X), 500_000)].copy()", 400),
    ("a = (X + 1).reshape(1000, 1000, 100).copy()", 1600),
    ("parts = [X[i : i + 100_000] * 2 for i in range(0, len(X), 100_000)]", 800),
    ("for i in range(0, len(X), 250_000):\n    total = (X[i : i + 250_000] ** 2).sum()", 200),
]


@pytest.mark.parametrize(("code", "megabytes"), CELLS)
def test_the_peak_follows_from_the_shapes(arrays, code, megabytes):
    assert_peak(forecast(code, arrays), megabytes)


@pytest.mark.slow
@pytest.mark.parametrize(("code", "megabytes"), CELLS[::4])
def test_pure_calls_are_forecast_without_seccomp(arrays, code, megabytes):
    assert_peak(forecast(code, arrays, sealed=False), megabytes)


def test_a_slice_pins_its_parent(arrays):
    assert_kept(forecast("a = (X + 1)[:10]", arrays), 800)
    assert_kept(forecast("a = (X + 1)[:10].copy()", arrays), 0)


def test_untouched_zeros_take_nothing():
    assert forecast("a = np.zeros((100_000, 1000))").peak < 5 * MB


def test_filling_zeros_from_an_earlier_cell_takes_their_memory():
    namespace = notebook("a = np.zeros((100_000, 1000))")
    assert_peak(forecast("total = a[:, 0].sum()", namespace), 0)
    assert_peak(forecast("a[:] = 1", namespace), 800)


def test_a_rebound_variable_is_freed_unless_history_holds_it():
    namespace = notebook("a = np.ones((100_000, 100))")
    assert_kept(forecast("a = a + 1", namespace), 0)
    namespace["Out"] = {1: namespace["a"][:5]}
    assert_kept(forecast("a = a + 1", namespace), 80)


def test_a_broadcast_is_named_with_its_real_shapes(arrays):
    (step,) = forecast("a = v.reshape(-1, 1) - v", arrays).steps
    assert step.cause == "shapes (20,000, 1) and (20,000,) broadcast to 20,000 x 20,000"


def test_an_allocation_that_no_sample_avoids_gives_a_lower_bound():
    result = forecast("a = np.mgrid[:90, :90, :90, :90]")
    assert result.verdict == "unknown"
    assert result.peak == pytest.approx(4 * 90**4 * 8, rel=0.01)


def test_the_longest_string_sets_the_width_of_all():
    words = ["short"] * 100_000
    words[61_803] = "x" * 2000
    assert_peak(forecast("a = np.array(words)", notebook(words=words)), 800)


@pytest.mark.parametrize(
    ("write", "megabytes"),
    [
        ("counts[:100] += 1", 4),
        ("counts[7] += 1", 0),
        ("top = counts[:100]\ntop[:] = 1", 4),
        ("np.add(1, 1, out=counts[:100])", 4),
        ("counts[:100].fill(1)", 4),
        ("counts += 1", 1600),
        ("counts[:, 0] += 1", 1600),
        ("for row in range(40_000):\n    counts[row] += 1", 1600),
    ],
)
def test_a_write_through_a_view_of_zeros_takes_only_its_pages(write, megabytes):
    assert_peak(forecast(f"counts = np.zeros((40_000, 5_000))\n{write}"), megabytes)
