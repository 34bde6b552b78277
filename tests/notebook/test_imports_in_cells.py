"""Under `%memguard on`, a cell that imports a library is forecast like any other."""

import pytest

HUGE = "x = np.ones((20_000, 20_000))"


@pytest.fixture(scope="module")
def on(module_kernel):
    module_kernel.must(
        "import pathlib, sys\nimport numpy as np, pandas as pd\n"
        "df = pd.DataFrame(np.random.default_rng(0).integers(0, 100, (200_000, 200), 'int8'))\n"
        "for name, text in dict(\n"
        "    slow='import time; time.sleep(3)', broken='raise SystemError',\n"
        "    endless='while True: pass',\n"
        ").items():\n"
        "    pathlib.Path(f'{name}.py').write_text(text)\n"
        # The fixes would be rehearsed too, each with its imports.
        "import memguard.fixes\nmemguard.fixes.find_fixes = lambda *_: ()"
    )
    return module_kernel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "code"),
    [
        ("lightgbm", "import lightgbm\nlightgbm.LGBMRegressor().fit(df, df[0])"),
        ("scipy", "def f():\n    from scipy.spatial.distance import pdist\n    pdist(df)\nf()"),
        ("polars", "import polars as pl\na = pl.DataFrame({'k': np.ones(10**5)})\na.join(a, 'k')"),
    ],
)
def test_it_is_refused_and_imports_nothing(on, library, code):
    pytest.importorskip(library)
    on.must("%memguard on --limit +300MB --rehearse 30")
    assert "Not run" in on.run(code).card
    assert not on.value(f"{library!r} in sys.modules")


@pytest.mark.slow
@pytest.mark.parametrize("code", ["import slow", "def f():\n    import slow\nf()"])
def test_an_import_has_time_of_its_own(on, code):
    on.must("%memguard on --limit +300MB --rehearse 2")
    assert "Not run" in on.run(f"{code}\n{HUGE}").card


@pytest.mark.parametrize(
    ("library", "error"), [("not_installed", "ModuleNotFoundError"), ("broken", "SystemError")]
)
def test_an_import_that_fails_gives_the_cells_own_error(on, library, error):
    on.must("%memguard on --limit +300MB --rehearse 30")
    assert on.run(f"import {library}\n{HUGE}").error == error


def test_an_import_that_never_ends_is_given_up(on):
    on.must(
        "%memguard off\nfrom unittest import mock\nfrom memguard import forecasting\n"
        "with mock.patch('memguard.sandbox.cutoff.IMPORT_SECONDS', 0.5):\n"
        f"    code = 'import endless; {HUGE}'\n"
        "    found = forecasting.forecast_if_near(code, globals(), memguard.budget('+300MB'))"
    )
    assert on.value("found.verdict") == "unknown"
