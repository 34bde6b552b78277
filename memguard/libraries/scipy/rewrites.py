"""Leave a sparse matrix sparse, or make it dense in half the bytes."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.fixes.proposal import Proposal, Ranked
from memguard.fixes.script import Script
from memguard.fixes.variables import assigned_name
from memguard.words import names

# What a sparse matrix does as an array would. `*`, `sum` and NumPy's functions differ silently.
_ALIKE = names("shape dtype ndim")
_LEARNING = names("fit fit_transform fit_predict transform predict predict_proba score partial_fit")
# The functions that take a table's rows as a set.
IGNORE_ROW_ORDER = [
    ("scipy", names("pdist cdist squareform linkage fcluster csr_matrix csr_array hstack zscore"))
]


def stay_sparse(script: Script) -> Iterator[Proposal]:
    sparse, narrower = [], []
    for call, observation in script.calls("scipy", "toarray todense"):
        if not isinstance(call.func, ast.Attribute) or not observation.result or call.args:
            continue
        if not script.is_notable(observation.result.nbytes):
            continue
        matrix = call.func.value
        if _takes_sparse(script, call, set()):
            sparse.append(script.replace(call, script.atom(matrix)))
        if observation.result.dtypes == ("float64",):
            narrower.append(script.append(matrix, '.astype("float32")'))
    changes = "you get a SciPy sparse matrix: scikit-learn takes it, but NumPy's functions don't"
    yield Proposal("Keep it sparse", sparse, changes)
    yield Proposal("Make it dense as float32", narrower, "its values keep about seven digits")


def _takes_sparse(script: Script, node: ast.AST, followed: set[str]) -> bool:
    """Whether everything that the cell does with a value works the same on a sparse matrix."""
    parent = script.parents[node]
    match parent:
        case ast.Assign() if name := assigned_name(parent):
            return _variable_takes_sparse(script, name, parent, followed)
        case ast.Attribute(_, attribute):
            return attribute in _ALIKE
        case ast.Subscript(owner, ast.Slice() | ast.Name(), ast.Load()) if owner is node:
            return _takes_sparse(script, parent, followed)
        case ast.Call(function) if script.function(function) == "sklearn.train_test_split":
            statement = script.parents[parent]
            targets = statement.targets[0] if isinstance(statement, ast.Assign) else None
            if not isinstance(targets, ast.Tuple) or node not in parent.args:
                return False
            assert isinstance(node, ast.expr) and isinstance(statement, ast.stmt)
            pair = targets.elts[2 * parent.args.index(node) :][:2]
            return all(
                _variable_takes_sparse(script, ast.unparse(t), statement, followed) for t in pair
            )
        case ast.Call(function):
            return (
                script.function(function).startswith("sklearn.")
                or getattr(function, "attr", "") in _LEARNING
            )
    return isinstance(parent, ast.Expr)


def _variable_takes_sparse(script: Script, name: str, source: ast.stmt, followed: set[str]) -> bool:
    uses = [
        node
        for node in script.nodes()
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load)
    ]
    later = [use for use in uses if script.start(use) >= script.end(source)]
    return name in followed or all(_takes_sparse(script, use, followed | {name}) for use in later)


OTHER_RESULT = (Ranked(60, stay_sparse),)
