"""A cell as the rewrites see it: its text, what the rehearsal saw in it, and the names in use."""

from __future__ import annotations

import ast
import builtins
import itertools
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from memguard.cells.bindings import DEFINITIONS, bound_anywhere, root_name
from memguard.cells.editing import CellText, Edit
from memguard.cells.flow import Flow, names_in
from memguard.cells.functions import global_names, is_own_module, own_functions_of
from memguard.cells.parsing import parse_python
from memguard.fixes.helpers import helpers_of
from memguard.records import Forecast
from memguard.rehearsal.model.findings import CallObservation, Findings, TableSummary
from memguard.words import names, shortened

# A cell magic has to stay on the first line, and so does the title of a Colab form.
_HEADER = re.compile(r"\A(?:\s*(?:%%|# ?@title).*\n)*")
_USUAL_ALIASES = {
    "pandas": "pd", "numpy": "np", "polars": "pl", "dask.dataframe": "dd",
    "matplotlib.pyplot": "plt",
}  # fmt: skip
_PLAIN = (str, int, float, bool, type(None))
# A table under this share of the cell's peak isn't worth an edit.
_NOTABLE_SHARE = 0.03

UNKNOWN: Any = object()
_CHANGING_METHODS = names("append clear extend insert pop remove setdefault update")


class Script(CellText):
    """The text is the cell's body, below copies of the user's functions that it calls."""

    def __init__(self, forecast: Forecast, findings: Findings, namespace: dict[str, Any]) -> None:
        code = forecast.code.replace("\r\n", "\n")
        header = _HEADER.match(code)
        self._header = header[0] if header else ""
        body = code[len(self._header) :]
        self._ending = "\n" * body.endswith("\n")
        self._helpers = helpers_of(parse_python(body), namespace)
        super().__init__("".join(h.text for h in self._helpers) + body.removesuffix("\n") + "\n")
        self.forecast = forecast
        self.namespace = namespace
        # How long a rewrite may read files to prove that it is safe.
        self.seconds: float = 0
        # Whether the cell, or a rewrite such as chunking, fits without another engine.
        self.is_served = False
        self.flow = Flow(self.parents, namespace)
        self.body = self.tree.body[len(self._helpers) :]
        self._taken = set(re.findall(r"\w+", self.text))
        self._bound = bound_anywhere(self.tree)
        self._assumed: Mapping[str, Any] = {}
        self._imports: dict[str, str] = {}
        self._imported = dict(_imports_in(ast.walk(self.tree)))
        self._sightings = self._placed(findings)

    def _placed(self, findings: Findings) -> dict[tuple[int, ...], CallObservation]:
        shifts, line = {}, 1
        for helper in self._helpers:
            shifts[helper.name] = line - helper.line
            line += helper.text.count("\n")
        shifts[""] = line - 1 - self._header.count("\n")
        return {
            (first + shifts[home], column, last + shifts[home], end): observation
            for (home, (first, column, last, end)), observation in findings.observations.items()
            if home in shifts
        }

    def seen(self, node: Any) -> CallObservation | None:
        """What an expression turned out to be, if it involved anything large."""
        if not isinstance(node, ast.expr):
            return None
        span = (node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0)
        return self._sightings.get(span)

    def result(self, node: ast.AST) -> TableSummary | None:
        observation = self.seen(node)
        return observation.result if observation else None

    def nodes(self) -> list[ast.expr | ast.stmt]:
        """Every placed node, in the order of the text."""
        placed = (node for node in self.parents if isinstance(node, ast.expr | ast.stmt))
        return sorted(placed, key=lambda node: (node.lineno, node.col_offset))

    def calls(self, libraries: str, names: str) -> Iterator[tuple[ast.Call, CallObservation]]:
        """The calls that were seen to be one of these functions or methods."""
        for node in self.nodes():
            observation = self.seen(node) if isinstance(node, ast.Call) else None
            if observation and observation.library in libraries.split():
                assert isinstance(node, ast.Call)
                if observation.name in names.split() and self.function(node.func) != "builtins.map":
                    yield node, observation

    def is_notable(self, size: float) -> bool:
        return size >= self.forecast.peak * _NOTABLE_SHARE

    def lookup(self, node: ast.AST) -> Any:
        """The value of a name that the cell leaves alone or imports, or of a module's attribute."""
        match node:
            case ast.Name(name) if name in self._imported:
                return _loaded(self._imported[name])
            case ast.Name(name) if name not in self._bound:
                return self.namespace.get(name, getattr(builtins, name, UNKNOWN))
            case ast.Attribute(owner, name):
                module = self.lookup(owner)
                if isinstance(module, types.ModuleType):
                    ours = module.__name__ == "memguard"
                    return (
                        getattr(module, name, UNKNOWN) if ours else vars(module).get(name, UNKNOWN)
                    )
        return UNKNOWN

    def function(self, node: ast.AST) -> str:
        """``"pandas.concat"`` for any spelling of that function; empty if it isn't known."""
        value = self.lookup(node)
        plain = types.FunctionType | types.BuiltinFunctionType | type
        if isinstance(value, plain) or type(value).__module__ == "numpy":
            module = getattr(value, "__module__", None) or "numpy"
            return f"{module.partition('.')[0]}.{getattr(value, '__name__', '')}"
        path = self._dotted(node)
        return f"{path.partition('.')[0]}.{path.rpartition('.')[2]}" if "." in path else ""

    def _dotted(self, node: ast.AST) -> str:
        """The path of what the cell imports, which may not be loaded yet."""
        if isinstance(node, ast.Attribute) and (owner := self._dotted(node.value)):
            return f"{owner}.{node.attr}"
        return self._imported.get(node.id, "") if isinstance(node, ast.Name) else ""

    def constant(self, node: ast.AST | None) -> Any:
        """The value of a literal, or of a name that surely holds plain data; else ``UNKNOWN``."""
        match node:
            case ast.Constant(value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.List(items) | ast.Tuple(items):
                values = [self.constant(item) for item in items]
                kind = list if isinstance(node, ast.List) else tuple
                return UNKNOWN if any(value is UNKNOWN for value in values) else kind(values)
            case ast.Dict(keys, items):
                pairs = [
                    (self.constant(k), self.constant(v)) for k, v in zip(keys, items, strict=True)
                ]
                known = all(isinstance(key, _PLAIN) and v is not UNKNOWN for key, v in pairs)
                return dict(pairs) if known else UNKNOWN
            case ast.BinOp(left, ast.Add(), right):
                one, other = self.constant(left), self.constant(right)
                return one + other if type(one) is type(other) in (list, str) else UNKNOWN
            case ast.JoinedStr(pieces):
                texts = [self.constant(piece) for piece in pieces]
                return UNKNOWN if any(text is UNKNOWN for text in texts) else "".join(texts)
            case ast.FormattedValue(inner, -1, None) if type(self.constant(inner)) in (str, int):
                return str(self.constant(inner))
            case ast.Name():
                return self._held_by(node)
        return UNKNOWN

    def constant_named(self, name: str, place: ast.expr) -> Any:
        """As ``constant``, for a name that only a string at ``place`` mentions."""
        return self._held_by(ast.copy_location(ast.Name(name, ast.Load()), place))

    @contextmanager
    def assuming(self, values: Mapping[str, Any]) -> Iterator[None]:
        """Take these as constants too: a function's variables, while one call of it is followed."""
        outer, self._assumed = self._assumed, values
        try:
            yield
        finally:
            self._assumed = outer

    def _held_by(self, name: ast.Name) -> Any:
        if name.id in self._assumed:
            return self._assumed[name.id]
        uses = [n for n in self.parents if isinstance(n, ast.Name) and n.id == name.id]
        stores = [use for use in uses if not isinstance(use.ctx, ast.Load)]
        if name.id not in self._bound:
            value = self.namespace.get(name.id, UNKNOWN)
        else:
            parameter = any(isinstance(n, ast.arg) and n.arg == name.id for n in self.parents)
            match self.parents[stores[0]] if len(stores) == 1 and not parameter else None:
                case ast.Assign([ast.Name()], source) as statement if statement in self.body:
                    earlier = self.end(statement) <= self.start(name)
                    value = self.constant(source) if earlier else UNKNOWN
                case _:
                    value = UNKNOWN
        changed = isinstance(value, list | dict) and (
            any(map(self._may_change, uses)) or self._is_changed_by_a_function(name.id)
        )
        return value if _is_plain(value) and not changed else UNKNOWN

    def _may_change(self, use: ast.Name) -> bool:
        parent = self.parents[use]
        if not isinstance(use.ctx, ast.Load):
            return False
        if isinstance(parent, ast.Subscript) and parent.value is use:
            return not isinstance(parent.ctx, ast.Load)
        while isinstance(parent, ast.keyword | ast.List | ast.Tuple | ast.Dict):
            parent = self.parents[parent]
        if isinstance(parent, ast.Call):
            return self._is_users(root_name(parent.func))
        # Under another name it could be changed unseen.
        return isinstance(parent, ast.Attribute | ast.Assign | ast.NamedExpr | ast.Return)

    def _is_users(self, name: str | None) -> bool:
        """Whether the name is that of a function, class, object or module of the user's."""
        value = self.namespace.get(name or "")
        defined = any(isinstance(node, DEFINITIONS) and node.name == name for node in self.parents)
        return defined or is_own_module(value) or any(own_functions_of(value))

    def _is_changed_by_a_function(self, variable: str) -> bool:
        """Whether a function from an earlier cell, which this one names, may add to a global."""
        values = (self.namespace.get(name) for name in names_in(self.tree))
        used = (global_names(each.__code__) for value in values for each in own_functions_of(value))
        return any(variable in words and words & _CHANGING_METHODS for words in used)

    def quote(self, node: ast.expr | ast.stmt) -> str:
        """A node's text for a caveat, since line numbers shift as a cell is rewritten."""
        code = " ".join(self.of(node).replace("`", " ").split())
        return f"`{shortened(code, 60)}`"

    def fresh(self, name: str) -> str:
        """``name``, numbered if the cell or the notebook already uses it."""
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        return next(n for n in itertools.chain([name], numbered) if self._is_free(n))

    def _is_free(self, name: str) -> bool:
        return not (name in self._taken or name in self.namespace or hasattr(builtins, name))

    def module(self, name: str) -> str:
        """What the user calls a module. The finished cell imports it if need be."""
        statements = itertools.takewhile(_is_import, self.body)
        for alias, path in _imports_in(statements):
            if path == name:
                return alias
        usual = _USUAL_ALIASES.get(name, name.rpartition(".")[2])
        loaded = sys.modules.get(name, UNKNOWN)
        known = [alias for alias, path in self._imported.items() if path == name]
        known += [
            alias
            for alias, value in self.namespace.items()
            if value is loaded and alias not in self._bound and not alias.startswith("_")
        ]
        in_use = names_in(self.tree)
        known.sort(key=lambda alias: (alias not in in_use, alias != usual))
        alias = known[0] if known else usual if self._can_import_as(usual) else self.fresh(usual)
        # With its import, the fix still runs after a restart.
        if self.namespace.get(alias) is not loaded or name == "memguard":
            self._imports[alias] = f"import {name}" + f" as {alias}" * (alias != name)
        return alias

    def member(self, module: str, name: str) -> str:
        """What to call a module's function or class. The finished cell imports it if need be."""
        path = f"{module}.{name}"
        statements = itertools.takewhile(_is_import, self.body)
        if (name, path) in _imports_in(statements):
            return name
        loaded = getattr(sys.modules.get(module), name, UNKNOWN)
        is_same = self.lookup(ast.Name(name)) is loaded is not UNKNOWN
        alias = name if is_same or self._can_import_as(name) else self.fresh(name)
        self._imports[alias] = f"from {module} import {name}" + f" as {alias}" * (alias != name)
        return alias

    def _can_import_as(self, alias: str) -> bool:
        return alias not in self.namespace and alias not in self._bound

    def rewritten(self, edits: Iterable[Edit]) -> str:
        """The whole cell with edits made. Raises ``SyntaxError`` if they don't leave it valid."""
        draft = CellText(self.edited(edits))
        copies, body = self._separate(draft)
        cell = CellText(body)
        used = names_in(draft.tree)
        imports = "".join(f"{line}\n" for alias, line in self._imports.items() if alias in used)
        leading = list(itertools.takewhile(_is_import, cell.tree.body))
        place = cell.line_start((leading[-1].end_lineno or 0) + 1) if leading else 0
        added = imports + "".join(f"\n{copy}" for copy in copies) + "\n" * bool(copies)
        added = added if leading else added.lstrip("\n")
        text = body[:place] + added + body[place:]
        return self._header + text.removesuffix("\n") + self._ending

    def _separate(self, draft: CellText) -> tuple[list[str], str]:
        """The helpers that changed, under new names so that the originals stay, and the body."""
        definitions = self._definitions(draft)
        changed = {h.name for h in self._helpers if h.text != definitions[h.name][1]}
        for _ in self._helpers:
            changed |= {name for name, (node, _) in definitions.items() if names_in(node) & changed}
        names = {name: self.fresh(f"{name}_lean") for name in changed}
        renames = [
            draft.replace(node, names[node.id])
            for node in draft.parents
            if isinstance(node, ast.Name) and node.id in names
        ]
        renamed = CellText(draft.edited(renames))
        definitions = self._definitions(renamed)
        copies = [
            re.sub(r"def\s+\w+", f"def {names[name]}", text, count=1)
            for name, (_, text) in definitions.items()
            if name in changed
        ]
        return copies, renamed.text[sum(len(text) for _, text in definitions.values()) :]

    def _definitions(self, draft: CellText) -> dict[str, tuple[ast.stmt, str]]:
        found, start = {}, 0
        for helper, node in zip(self._helpers, draft.tree.body, strict=False):
            end = draft.line_start((node.end_lineno or 0) + 1)
            found[helper.name], start = (node, draft.text[start:end]), end
        return found


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _imports_in(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, str]]:
    """Names and the dotted paths that they are bound to."""
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (top, top)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def _loaded(path: str) -> Any:
    if path in sys.modules:
        return sys.modules[path]
    module, _, name = path.rpartition(".")
    return vars(sys.modules[module]).get(name, UNKNOWN) if module in sys.modules else UNKNOWN


def _is_plain(value: object, depth: int = 0) -> bool:
    if type(value) in (list, tuple, dict) and depth < 3:
        items: Any = value
        inner = [*items, *items.values()] if isinstance(items, dict) else items
        return len(inner) <= 10_000 and all(_is_plain(item, depth + 1) for item in inner)
    return type(value) in _PLAIN
