"""Copy the results that run.py saved into docs/benchmarks.md, and the plot into docs/images.

    python benchmarks/publish.py

Each goes between the page's `<!-- SECTION -->` and `<!-- end -->`. A section that failed or has not
been run is left as it is, and named. A long table is folded away, so that its summary can be found.
"""

from __future__ import annotations

import re
import shutil

from run import FOLDER, RESULTS, SECTIONS

DOCS = FOLDER.parent / "docs"
SAVED = re.compile(
    r"## \w+\n\n(?P<machine>.*?)\nLoad at the start: \S+\n(?P<figures>.*)\nok, \d+ s\n", re.DOTALL
)
LONG_TABLE = re.compile(r"^(?:\|.*\n){40,}", re.MULTILINE)


def folded(text: str) -> str:
    return LONG_TABLE.sub(r"<details><summary>Every row</summary>\n\n\g<0>\n</details>\n", text)


def with_block(page: str, name: str, text: str) -> str:
    before, start, rest = page.partition(f"<!-- {name} -->")
    _, end, after = rest.partition("<!-- end -->")
    if not end:
        raise SystemExit(f"docs/benchmarks.md has no place for {name}.")
    return f"{before}{start}\n\n{text.strip()}\n\n{end}{after}"


def main() -> None:
    page = (DOCS / "benchmarks.md").read_text()
    for name in SECTIONS:
        path = RESULTS / f"{name}.md"
        saved = SAVED.fullmatch(path.read_text()) if path.exists() else None
        if not saved:
            print(f"{name} is left as it was: it {'failed' if path.exists() else 'was not run'}.")
            continue
        page = with_block(page, name, folded(saved["figures"]))
        page = with_block(page, "machine", saved["machine"])
        if name == "forecasts":
            shutil.copy(RESULTS / "forecasts.png", DOCS / "images")
    (DOCS / "benchmarks.md").write_text(page)


if __name__ == "__main__":
    main()
