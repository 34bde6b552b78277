"""The docs name what the code has, their links lead somewhere, and the guide's examples run."""

import dataclasses
import inspect
import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from kernels import Kernel

import memguard
from memguard.notebook import flags
from memguard.notebook.magics import LINE_USAGE, MemGuard

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links_in(page):
    return re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def rows_under(heading, text=REFERENCE):
    """What is set as code in the first column of a section's tables."""
    section = text.partition(f"# {heading}\n")[2].partition("\n#")[0]
    return re.findall(r"`([^`]+)`", " ".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE)))


def call_of(name):
    signature = inspect.signature(getattr(memguard, name))
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return f"{name}{inspect.Signature(bare)}".replace("'", '"')


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_in(target))

    assert [link for link in links_in(page) if not resolves(link)] == []


def test_the_readme_lists_every_page():
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= set(links_in(PAGES[0]))


def test_the_reference_has_every_function_with_its_arguments():
    functions = [name for name in memguard.__all__ if name.islower()]
    assert sorted(rows_under("Functions")) == sorted(map(call_of, functions))


@pytest.mark.parametrize("name", [name for name in memguard.__all__ if not name.islower()])
def test_the_reference_has_every_class_with_its_fields(name):
    assert f"`{name}`" in REFERENCE
    if dataclasses.is_dataclass(kind := getattr(memguard, name)):
        public = [field.name for field in dataclasses.fields(kind) if field.name[0] != "_"]
        assert sorted(rows_under(f"`{name}`")) == sorted(public)


def test_the_reference_has_every_flag_and_command():
    assert flags.USAGE in REFERENCE
    listed = {row.split()[0] for row in rows_under("The cell magic") if row.startswith("--")}
    assert listed == set(flags._parser._option_string_actions)
    commands = {row.split()[1] for row in rows_under("Line magics") if "%memguard " in row}
    assert commands == {"help", *re.findall(r"\b(?!memguard|or\b)[a-z]+", LINE_USAGE)}


def test_the_reference_has_every_setting():
    settings = MemGuard.class_trait_names(config=True)
    assert sorted(rows_under("Settings")) == sorted(settings)
    assert all(f"`MEMGUARD_{name.upper()}`" in REFERENCE for name in settings)


def test_the_reference_has_every_field_of_a_stored_record():
    stored = json.loads((ROOT / "tests/watch/samples/record_format_1.json").read_text())
    fields = {*stored, "told", "rescued", *(f"cell.{name}" for name in stored["cell"])}
    assert set(rows_under("The stored format")) == fields


def write_the_guides_files(folder):
    rows = np.arange(3000)
    trips = pd.DataFrame({"zone": rows % 3, "fare": rows % 10 + 0.5, "tipped": rows % 2})
    trips.to_parquet(folder / "trips.parquet")
    trips.to_csv(folder / "trips.csv", index=False)
    trips.to_json(folder / "reviews.jsonl", orient="records", lines=True)
    (folder / "shards").mkdir()
    trips[:1000].to_csv(folder / "shards/1.csv", index=False)
    trips[1000:].to_csv(folder / "shards/2.csv", index=False)


def test_the_guides_examples_run_in_order(tmp_path):
    """The last is a configuration file, which tests/notebook/test_unattended.py tries."""
    guide = (ROOT / "docs/guide.md").read_text()
    *examples, configuration = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    assert configuration.startswith("c.")
    if not find_spec("dask"):
        examples = [example for example in examples if "dask" not in example]
    write_the_guides_files(tmp_path)
    with Kernel(tmp_path, {"MEMGUARD_REHEARSE": "30"}) as kernel:
        for example in examples:
            kernel.must(example)
        assert kernel.value("[len(trips), float(total), data.rows]") == [3000, 15_000, 3000]
        assert kernel.value("run.report.outcome") == "finished"


def test_the_layout_is_the_real_one():
    listed = [Path(part) for part in rows_under("Layout", prose_of(ROOT / "docs/contributing.md"))]
    layers = re.search(r"^layers = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)
    assert [part.stem for part in listed] == re.findall(r"\w+", layers[1])
    modules = [*ROOT.glob("memguard/[!_]*.py"), *ROOT.glob("memguard/*/__init__.py")]
    assert {path.relative_to(ROOT).parts[1] for path in modules} == set(map(str, listed))
