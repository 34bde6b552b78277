"""One JupyterLab and one browser for the folder. Screenshots are left in its temporary folder."""

import shutil

import pytest


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    pytest.importorskip("playwright")
    pytest.importorskip("jupyterlab")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    from .lab import jupyterlab

    with pytest.MonkeyPatch.context() as patch:
        # Time to spare, since the machine may be busy.
        patch.setenv("MEMGUARD_REHEARSE", "10")
        with jupyterlab(tmp_path_factory.mktemp("lab")) as started:
            yield started
