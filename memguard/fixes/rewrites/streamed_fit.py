"""In place of loading all the files and then fitting, feed the model from ``memguard.batches``."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from memguard.cells.bindings import binds
from memguard.cells.editing import STEP, Edit, argument, keyword
from memguard.cells.flow import names_in
from memguard.fixes.batch_feed import BatchFeed, may_be_fitted
from memguard.fixes.proposal import Proposal, joined, no_longer_made
from memguard.fixes.script import UNKNOWN, Script
from memguard.fixes.training_rows import RowSource, Trail, Unfit
from memguard.fixes.variables import assigned_name, without_names
from memguard.rehearsal.model.details import Incremental

_PARTIAL_BATCH, _PASSES = 1024, 5
# These have an entry for each row, or need the rows to be in memory.
_BY_ROW = ("sample_weight", "steps_per_epoch")


@dataclass(frozen=True)
class BatchedFit:
    """How one kind of model learns from batches."""

    # The parameter of `fit` that takes the features.
    features: str
    batch_size: str
    # The lines in place of the fit.
    lines: Callable[[BatchFeed], list[str]]
    changes: str
    # The parameter that takes a pair of held-out features and targets, if it can take batches.
    validation: str = ""


# Says how a statement's call of `fit` would take batches; None for another kind of model.
Learner = Callable[[Script, ast.stmt, ast.Call], BatchedFit | None]


def propose(script: Script) -> Iterator[Proposal]:
    return propose_for(script, _incremental)


def _incremental(script: Script, statement: ast.stmt, fit: ast.Call) -> BatchedFit | None:
    assert isinstance(fit.func, ast.Attribute)
    seen, model = script.seen(fit), fit.func.value
    if not (incremental := seen.detail(Incremental) if seen else None):
        return None
    return BatchedFit(
        "X",
        str(_PARTIAL_BATCH),
        lambda feed: _partial_fits(script, statement, model, feed, incremental),
        "the model learns by `partial_fit` from shuffled float32 batches, so it differs",
    )


def propose_for(script: Script, learner: Learner) -> Iterator[Proposal]:
    for statement in script.body:
        match statement:
            case ast.Expr(call) | ast.Assign([ast.Name()], call) if script.stands_alone(statement):
                if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "fit":
                    yield from _first_that_suits(script, statement, call, learner)


def _first_that_suits(
    script: Script, statement: ast.stmt, fit: ast.Call, learner: Learner
) -> list[Proposal]:
    """Held-out rows that only the fit uses needn't be loaded either."""
    way = learner(script, statement, fit)
    if way is None or len(fit.args) > 2 or any(o.arg in (None, *_BY_ROW) for o in fit.keywords):
        return []
    for each in (way, replace(way, validation="")) if keyword(fit, way.validation) else (way,):
        with suppress(Unfit):
            return [_streamed(script, statement, fit, each)]
    return []


def _streamed(script: Script, statement: ast.stmt, fit: ast.Call, way: BatchedFit) -> Proposal:
    trail, features = Trail(script), argument(fit, 0, way.features)
    source = trail.source(features, argument(fit, 1, "y"))
    if source.is_held_out or (
        source.scaler and source.scaler.fit not in {*trail.statements, statement}
    ):
        raise Unfit
    if validation := keyword(fit, way.validation):
        pair = validation.elts if isinstance(validation, ast.Tuple | ast.List) else []
        if len(pair) != 2 or trail.source(*pair) != replace(source, is_held_out=True):
            raise Unfit
    feed = BatchFeed(script, trail, source, validates=validation is not None)
    kept = (o for o in fit.keywords if o.arg not in ("x", "X", "y", way.validation))
    if any(names_in(option) & trail.names for option in kept) or _drops_more(trail):
        raise Unfit
    made = _place_definitions(script, trail, source, feed, statement, way.batch_size)
    is_kept = made is not statement and made not in trail.statements
    feed.add_the_rest(statement)
    feed.lines[statement] += way.lines(feed)
    edits = [
        (script.after if each is made and is_kept else script.in_place_of)(each, feed.lines[each])
        for each in {*trail.statements, *feed.lines}
    ]
    deletions = (s for s in script.body if isinstance(s, ast.Delete) and names_in(s) & trail.names)
    edits += [without_names(script, deletion, trail.names) for deletion in deletions]
    edits += _other_uses(script, trail, statement, made, getattr(features, "id", ""), feed.name)
    return Proposal(
        "Train on batches from the files",
        edits,
        joined(way.changes, *feed.changes, no_longer_made(script, trail.names)),
        warning="the parsed rows take room in the temporary folder, on disk",
        stays_unsized=f"steps_per_epoch=len({feed.name})",
    )


def _drops_more(trail: Trail) -> bool:
    """Whether a line that goes also assigns something that is of no concern to the fit."""
    remade = trail.split.statement if trail.split else None
    lines = (s for s in trail.statements if isinstance(s, ast.Assign) and s is not remade)
    return any(isinstance(s.targets[0], ast.Tuple) and binds(s) - trail.names for s in lines)


def _place_definitions(
    script: Script, trail: Trail, source: RowSource, feed: BatchFeed, fit: ast.stmt, batch_size: str
) -> ast.stmt:
    """Put the batches where the cell first needs them, and give that statement."""
    definitions = feed.definitions(batch_size)
    needing = trail.split.statement if trail.split else source.scaler and source.scaler.fit
    place = needing or max(trail.statements, key=script.start, default=fit)
    between = script.body[script.body.index(place) + 1 : script.body.index(fit)]
    needed = names_in(ast.parse("\n".join(definitions)))
    late = [statement for statement in between if binds(statement) & needed]
    if not needing:
        # They wait for an argument that gets its value after the table's last part.
        place, late = (late[-1] if late else place), []
    for setting in late:
        name, value = assigned_name(setting), script.constant(getattr(setting, "value", None))
        earlier = script.body[script.body.index(place) : script.body.index(setting)]
        if not name or value is UNKNOWN or script.flow.mentions(earlier, name):
            raise Unfit
        if not script.stands_alone(setting) or names_in(setting) != {name}:
            raise Unfit
        feed.lines[place].append(script.of(setting))
        feed.lines[setting] = []
    feed.lines[place] += definitions
    return place


def _partial_fits(
    script: Script, statement: ast.stmt, model: ast.expr, feed: BatchFeed, incremental: Incremental
) -> list[str]:
    classifies, iterates = incremental.classifies, incremental.has_max_iter
    learner = assigned_name(statement) or getattr(model, "id", None)
    if learner is None:
        raise Unfit
    X, y = script.fresh("X_batch"), script.fresh("y_batch")
    given = f"{feed.scaled(X)}, {y}" + f", classes={feed.name}.classes" * classifies
    lines = [f"for {X}, {y} in {feed.name}:", f"{STEP}{learner}.partial_fit({given})"]
    if iterates:
        lines = [f"for {script.fresh('epoch')} in range({_PASSES}):", *(STEP + n for n in lines)]
    made = script.of(model)
    lead = [f"{learner} = {made}"] * (learner != made)
    if may_be_fitted(script, statement, model):
        # `fit` forgets what the model has learnt, and `partial_fit` would add to it.
        lead.insert(0, f"{made} = {script.module('sklearn')}.clone({made})")
    return lead + lines


def _other_uses(
    script: Script, trail: Trail, fit: ast.stmt, made: ast.stmt, features: str, name: str
) -> Iterator[Edit]:
    """The shape of the features is still known. Any other use of the table rules the fix out."""
    sizes = {
        f"{features}.shape[0]": f"{name}.rows",
        f"len({features})": f"{name}.rows",
        f"{features}.shape": f"({name}.rows, len({name}.columns))",
    }
    for each in trail.features:
        sizes[f"{each}.shape[1]"] = sizes[f"{each}.shape[-1]"] = f"len({name}.columns)"
        sizes[f"{each}.shape[1:]"] = f"(len({name}.columns),)"
    for statement in script.body:
        if statement in (*trail.statements, fit) or isinstance(statement, ast.Delete):
            continue
        for node in ast.walk(statement):
            if not isinstance(node, ast.Name):
                continue
            if not any(node.id == gone or script.flow.may_read(node, gone) for gone in trail.names):
                continue
            outer = [n for n in script.flow.ancestors(node) if isinstance(n, ast.expr)][:2]
            size = next((n for n in reversed(outer) if script.of(n) in sizes), None)
            if size is None or script.start(statement) < script.start(made):
                raise Unfit
            yield script.replace(size, sizes[script.of(size)])
