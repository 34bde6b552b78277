"""The HTML of a card: whatever a record holds, it is well formed and users' text stays text."""

import base64
import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from memguard.records import Budget, Fix, Forecast, Report, Step, Stop
from memguard.views import as_html, as_text, card, gauge, html

from .sample_records import BUDGET, FITS, GB, TOO_BIG, ran, report

HOSTILE = "<img src=x onerror=alert(1)>\"'&amp;`</span><script>`\x1b[2J"
OUR_TAGS = {"div", "span", "b", "img", "details", "summary", "button", "style", "wbr"}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.open, self.text = [], [], ""
        self.feed(source)
        assert not self.open

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.open += [tag] * (tag not in ("img", "wbr"))

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.text += data


sizes = st.sampled_from([0, 1, 999_999, 10**9, 10**30])
changes = sizes | sizes.map(lambda size: -size)
words = st.sampled_from(["", "\n", "two\nlines", "\udc80", HOSTILE])


def some(items):
    return st.lists(items, max_size=9).map(tuple)


budgets = st.builds(Budget, sizes, sizes, sizes, words)
steps = st.builds(
    Step, st.integers(1, 9), words, st.none() | sizes, st.none() | changes, words, words
)
fixes = st.builds(Fix, words, words, sizes, st.booleans(), words, st.booleans())
verdicts = st.sampled_from(["fits", "tight", "exceeds", "unknown"])
forecasts = st.builds(
    Forecast,
    sizes,
    sizes,
    sizes,
    changes,
    verdicts,
    some(steps),
    some(fixes),
    budgets,
    some(words),
    words,
)
stops = st.builds(
    Stop,
    st.none() | st.just(2),
    words,
    st.none() | sizes,
    some(st.tuples(words, sizes)),
    st.integers(0, 2),
)
reports = st.builds(
    Report,
    st.sampled_from(["finished", "failed", "refused", "stopped", "forecast-only"]),
    st.none() | forecasts,
    sizes,
    changes,
    st.floats(0, 10**6),
    some(st.tuples(st.floats(0, 99), sizes)).map(sorted).map(tuple),
    budgets,
    some(words),
    st.none() | fixes,
    st.none() | stops,
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(budgets | steps | fixes | forecasts | reports)
def test_any_record_shows_itself_safely(record):
    assert "\x1b" not in as_text(record).encode().decode()
    for source in (as_html(record), html.render(card.of(record, "%%memguard"))):
        for tag, attributes in Page(source.encode().decode()).tags:
            assert tag in OUR_TAGS
            assert tag != "img" or attributes["src"].startswith("data:image/svg+xml;base64,")


def test_code_is_shown_and_inserted_exactly():
    code = "df = read(\"<b>'a' & `b` $x$.csv\")"
    fix = Fix("Fix", code, GB, True)
    page = Page(
        html.render(card.of(report("refused", replace(TOO_BIG, fixes=(fix,))), "%%memguard"))
    )
    assert f"+ {code}" in page.text
    [button] = [attributes for tag, attributes in page.tags if tag == "button"]
    assert json.loads(button["data-commandlinker-args"])["args"] == {"text": f"%%memguard\n{code}"}


def test_the_bar_is_to_scale():
    source = gauge.render(card.of(TOO_BIG).gauge, "danger")
    boxes = [
        tuple(map(float, box)) for box in re.findall(r"left:([\d.]+)%;width:([\d.]+)%", source)
    ]
    full = (BUDGET.used + TOO_BIG.high) / 100
    *_, forecast_range, limit_mark = boxes
    assert forecast_range == (round((BUDGET.used + 44 * GB) / full, 2), round(9 * GB / full, 2))
    assert limit_mark == (round(BUDGET.limit / full, 2), 0)


def test_a_vast_forecast_doesnt_squash_the_bar_of_a_run():
    source = gauge.render(card.of(ran(replace(TOO_BIG, high=10**15))).gauge, "good")
    assert re.findall(r"left:([\d.]+)%;width", source)[-1] == "80.00"


def test_a_long_trace_stays_small_and_keeps_its_spike():
    timeline = [(n / 10, BUDGET.used + n) for n in range(50_000)]
    timeline[31_337] = (3133.7, BUDGET.limit)
    assert timeline[31_337] in gauge.thin(timeline, 160)
    source = as_html(replace(ran(FITS), timeline=tuple(timeline)))
    assert len(source) < 12_000
    svg = base64.b64decode(re.search(r'base64,([^"]+)', source)[1])
    assert ElementTree.fromstring(svg).find("{*}polyline") is not None
