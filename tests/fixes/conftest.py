import pytest
from fixes.notebook import Notebook, write_files


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("fixes")
    write_files(made)
    return made


@pytest.fixture
def notebook(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MEMGUARD_REHEARSE", "60")
    # What earlier tests left in the heap would otherwise be taken off each figure.
    monkeypatch.setattr("memguard.host.pages.resident_spare", lambda: 0)
    return Notebook()
