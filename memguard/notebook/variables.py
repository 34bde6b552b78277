"""``%memguard vars`` and ``free``: what holds the kernel's memory, and letting some of it go."""

from __future__ import annotations

from typing import Any

from memguard import host, watch
from memguard.cells.constants import shape_of
from memguard.host import native
from memguard.notebook import history, releases
from memguard.notebook.names import named_values
from memguard.records import Forecast
from memguard.sizes import MB, format_size
from memguard.values import holdings
from memguard.views.model import Inventory, Variable
from memguard.views.variables import is_large

# Keys for what IPython holds, apart from the ids that are the keys of variables.
_RESULTS, _ERRORS = "Out", "the last traceback"
_WORTH_A_PROBE = 8 * MB
_PROBE_SECONDS = 1.0
_MOST_PARTNERS = 3


def take_inventory(
    shell: Any, limit: str | int | None, *, probe: bool = True, with_out: bool = False
) -> Inventory:
    """Each variable, largest first. ``probe`` also measures what the allocators hold.

    With ``with_out`` a variable counts as gone from `Out` too, as after the Delete button.
    """
    values: dict[int | str, object] = {}
    names: dict[int | str, list[str]] = {_RESULTS: [_RESULTS], _ERRORS: [_ERRORS]}
    for name, value in named_values(shell):
        values[id(value)] = value
        names.setdefault(id(value), []).append(name)
    results = history.results(shell, without=values if with_out else ())
    kept = {_RESULTS: results, _ERRORS: history.errors(shell)}
    bundles: dict[int | str, object] = {
        key: holdings.Bundle(found.values()) for key, found in kept.items()
    }
    boundaries = [
        shell.user_ns,
        shell.user_global_ns,
        shell.user_ns_hidden,
        shell.user_ns.get("_oh"),
    ]
    with watch.unguarded():
        shares = holdings.shares_of({**values, **bundles}, map(id, boundaries))
        spare = _allocators_spare() if probe else 0
    variables = [
        _variable(names, key, value, shares.holdings[key]) for key, value in values.items()
    ]
    # A class's methods and settings are not what anyone looks for here.
    variables = [each for each in variables if is_large(each) or each.names[0] in shell.user_ns]
    in_results, in_history = shares.only_in([_RESULTS]), shares.only_in(kept)
    return Inventory(
        host.budget(limit),
        tuple(sorted(variables, key=lambda each: (-each.own - each.shared, -each.mapped))),
        in_variables=sum(shares.by_holders.values()) - in_history,
        in_results=in_results,
        in_tracebacks=in_history - in_results,
        in_allocators=spare,
    )


def free(shell: Any) -> int:
    """Release what only history, tracebacks and allocators hold. Returns how much came back."""
    return releases.freed_by(lambda: forget_history(shell))


def forget_history(shell: Any) -> None:
    history.forget_results(shell)
    history.forget_errors(shell)


def remarks_on_refusal(shell: Any, forecast: Forecast, limit: str | int | None) -> list[str]:
    """A note, if `%memguard free` alone would make the cell fit."""
    budget = forecast.budget
    if forecast.peak > budget.limit or host.is_counted_from_usage(limit):
        return []
    spare = take_inventory(shell, limit).releasable
    room = budget.limit - budget.used + spare
    if forecast.high > room or forecast.peak > room - watch.reserve(room):
        return []
    return [
        f"`%memguard free` would make it fit: {format_size(spare)} is held only by `Out`,"
        " tracebacks and allocators."
    ]


def _variable(
    names: dict[int | str, list[str]], key: int | str, value: object, holding: holdings.Holding[Any]
) -> Variable:
    partners = [names[other][0] for other, _ in holding.partners.most_common(_MOST_PARTNERS)]
    return Variable(
        tuple(names[key]),
        id(value),
        description_of(value),
        holding.own,
        holding.shared,
        tuple(partners),
        holding.mapped,
        holding.complete,
    )


def description_of(value: object) -> str:
    kind = type(value).__name__
    try:
        shape = shape_of(value)
        if kind == "ndarray":
            kind = f"{value.dtype.name} array"  # type: ignore[attr-defined]
    except Exception:  # It is half built, or closed.
        shape = None
    return f"{kind}, {' x '.join(f'{length:,}' for length in shape)}" if shape else kind


def _allocators_spare() -> int:
    """The resident memory that the allocators hold for reuse.

    Only releasing it tells how much is resident, so a fork does that.
    """
    if native.spare_at_most() < _WORTH_A_PROBE:
        return 0
    return max(releases.would_free(native.release_unused, seconds=_PROBE_SECONDS) or 0, 0)
