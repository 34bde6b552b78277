"""Flags, help, the line magic and settings."""

import pytest
from IPython.core.error import UsageError

from memguard.notebook import flags
from memguard.run import Options


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("", Options()),
        ("--limit 1.5 GiB --force", Options(limit="1.5 GiB", force=True)),
        ("--limit='+500 MB'  # leave room", Options(limit="+500 MB")),
        ("--limit 80% --rehearse 0", Options(limit="80%", rehearse=0)),
        ("--dry-run --fix --watch-only", Options(dry_run=True, fix=True, watch_only=True)),
    ],
)
def test_flags(line, options):
    assert flags.parse(line) == options


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--limit", "8GB"),
        ("--limit lots", "'lots' is not a size. Write it like 8GB"),
        ("--limit 400", "would be 400 bytes. Give it a unit, as in --limit 400MB"),
        ("--limit +400", "--limit +400MB"),
        ("--limit -5GB", "8GB"),
        ("--limit '8GB", "No closing quotation"),
        ("8GB", "--limit SIZE, where"),
        ("--dryrun", "Did you mean --dry-run?"),
        ("--watch_only", "Did you mean --watch-only?"),
        ("force", "Did you mean --force?"),
        ("--force=yes", "--force"),
        ("--rehearse", "number of seconds"),
        ("--rehearse -1", "number of seconds"),
        ("--rehearse nan", "number of seconds"),
    ],
)
def test_a_slip_shows_the_right_form(line, message):
    with pytest.raises(UsageError) as raised:
        flags.parse(line)
    assert message in str(raised.value)
    assert str(raised.value).endswith(flags.USAGE)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%memguard --limit lots\nprint('ran')", "is not a size"),
        ("%%memguard --nonsense\nprint('ran')", flags.USAGE),
        ("%%memguard", "body is empty"),
        ("%memguard --limit 4GB\nprint('ran')", "two % signs"),
        ("%memguard nonsense", "%memguard fix [N]"),
    ],
)
def test_a_usage_error_runs_nothing_and_shows_no_traceback(module_kernel, cell, message):
    result = module_kernel.run(cell)
    assert result.error == "UsageError"
    assert message in result.stderr
    assert "ran\n" not in result.stdout
    assert not result.traceback


def test_fix_before_any_report(kernel):
    assert "no report yet" in kernel.run("%memguard fix").stderr


@pytest.mark.parametrize("cell", ["%%memguard?", "%memguard?", "%memguard --help"])
def test_help(module_kernel, cell):
    result = module_kernel.must(cell)
    pages = [payload["data"]["text/plain"] for payload in result.reply["payload"]]
    assert flags.USAGE in "".join([result.stdout, *pages])


def test_line_magic_shows_the_budget_and_follows_config(kernel):
    assert " used and " in kernel.must("%memguard").card
    kernel.must("%config MemGuard.limit = '700MB'")
    assert "limit 700 MB, from MemGuard.limit" in kernel.must("%memguard").card
    kernel.must("%%memguard\npass")
    assert kernel.report()["budget"]["limit"] == 700_000_000
    kernel.must("%%memguard --limit 600MB\npass")
    assert kernel.report()["budget"]["limit"] == 600_000_000

    assert "limit 700 MB" in kernel.must("%reload_ext memguard\n%memguard").card
    for cell in ("%config MemGuard.limit = 'lots'", "%%memguard\npass"):
        assert "MemGuard.limit: 'lots' is not a size" in kernel.run(cell).stderr
    kernel.must("%config MemGuard.limit = None")
    assert "MemGuard.limit" not in kernel.must("%memguard").card


def test_config_lists_every_setting(module_kernel):
    listing = module_kernel.must("%config MemGuard").stdout
    for name in ("limit", "rehearse", "arrow_system_pool", "progress"):
        assert f"MemGuard.{name}" in listing


def test_a_bad_variable_is_named(kernel):
    kernel.must("%env MEMGUARD_LIMIT=lots")
    for cell in ("%memguard", "%%memguard\npass"):
        result = kernel.run(cell)
        assert result.error == "UsageError"
        assert "MEMGUARD_LIMIT: 'lots' is not a size" in result.stderr
