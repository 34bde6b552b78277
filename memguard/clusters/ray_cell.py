"""Reads a cell for the Ray Data pipelines that it builds, and the steps that run them.

Building a pipeline is lazy, so that much is done for real, where the user has allowed it.
"""

from __future__ import annotations

import ast
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from memguard.clusters import ray_internals
from memguard.clusters.probe_values import OPAQUE, PlainValues, is_opaque, path_of
from memguard.clusters.staging import is_dataset
from memguard.rehearsal.cell import DEFINITIONS, Cell, names_bound, root_name
from memguard.rehearsal.functions import definition_of, is_own
from memguard.rehearsal.words import names

Kind = Literal["stream", "store", "fetch", "put", "shuffle", "train"]

_LAZY = names(
    "add_column drop_columns filter flat_map limit map map_batches random_sample rename_columns "
    "select_columns shuffle_batches union with_column with_columns repartition zip join"
)
_SHUFFLES = names("random_shuffle randomize_block_order sort groupby")
_STORES = names("materialize split split_at_indices split_proportionately train_test_split")
_FETCHES = names("to_pandas take_all")
_STREAMS = names("count max mean min std sum unique aggregate size_bytes to_tf streaming_split")
_PUTS = names("from_pandas from_numpy from_arrow from_items")
# Ray's own small records of settings, which are safe to make.
_SETTINGS = names(
    "ActorPoolStrategy TaskPoolStrategy ExecutionOptions ExecutionResources FileShuffleConfig "
    "Partitioning"
)
_SAMPLED_BYTES = 8_000_000
_SAMPLED_ITEMS = 100_000


@dataclass(frozen=True)
class Pipeline:
    """A Dataset of the cell's. If it wasn't built, ``why`` says why not."""

    dataset: Any = None
    why: str = ""
    # The cell's calls that built it.
    calls: tuple[ast.Call, ...] = ()
    # A split has this share of the dataset's rows.
    share: float = 1
    # An earlier step has put all of it in the store.
    stored: bool = False


@dataclass(frozen=True)
class Made:
    """A trainer or its configuration, as the arguments that it was given."""

    kind: str
    arguments: dict[str, Any]
    call: ast.Call | None = None


@dataclass(frozen=True)
class Use:
    """A call that runs a pipeline, or makes it hold everything."""

    index: int
    kind: Kind
    name: str
    call: ast.Call
    pipeline: Pipeline = Pipeline()
    arguments: dict[str, Any] = field(default_factory=dict)
    # Of the data that is put in the store.
    size: int | None = None
    trainer: Made | None = None


@dataclass
class Reading:
    uses: list[Use] = field(default_factory=list)
    # The statements in which nothing happens but Ray's work and plain arithmetic.
    understood: set[int] = field(default_factory=set)
    stand_ins: dict[int, float] = field(default_factory=dict)
    # The maps whose function is a class, and so runs in actors.
    actor_calls: set[ast.Call] = field(default_factory=set)
    # The name that the cell has for the `ray` module, if it has one.
    ray_name: str = ""


def read_cell(cell: Cell, namespace: dict[str, Any], why_not: str) -> Reading:
    """Pipelines are built unless there is a reason ``why_not``."""
    reader = _Reader(namespace, why_not)
    with nullcontext() if why_not else reader.own_settings():
        for index, statement in enumerate(cell.statements):
            reader.read(index, statement, certain=statement in cell.tree.body)
    if path_of(reader.named("ray")) == "ray":
        reader.reading.ray_name = "ray"
    return reader.reading


class _Reader(PlainValues):
    def __init__(self, namespace: dict[str, Any], why_not: str) -> None:
        super().__init__(namespace, trusted=not why_not)
        self.reading = Reading()
        self._why_not, self._index = why_not, 0
        # The names that stand for pipelines and trainers. Functions must not see these.
        self._symbols: dict[str, Any] = {}
        # Copies of Ray's settings, which the cell may change, by the id of the original or copy.
        self._settings: dict[int, Any] = {}
        self._calls = self._known_calls = self._ray_calls = 0

    def own_settings(self) -> Any:
        from ray.data import DataContext

        original = DataContext.get_current()
        self._current = self._settings[id(original)] = self._own(original.copy())
        return DataContext.current(self._current)

    def read(self, index: int, statement: ast.stmt, *, certain: bool) -> None:
        """A statement that isn't ``certain`` may run many times, or never."""
        self._index = index
        self._calls = self._known_calls = self._ray_calls = 0
        if isinstance(statement, ast.Import | ast.ImportFrom):
            return self.bind_imports(statement)
        if isinstance(statement, DEFINITIONS):
            return self.define(statement)
        targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
        parts = [n for n in ast.iter_child_nodes(statement) if n not in targets]
        values = [self.value(n) for n in parts if isinstance(n, ast.expr | ast.withitem)]
        if isinstance(statement, ast.Assign | ast.AnnAssign) and values:
            value = values[-1] if certain else _doubted(values[-1])
            for target in filter(None, targets):
                self._assign(target, value)
        else:
            heads = [*filter(None, targets), *getattr(statement, "items", ())]
            changed = {name for head in heads for name in names_bound(head)}
            if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
                # A call that is there for its effect may change the list that it is called on.
                owner = root_name(statement.value) or ""
                changed |= {owner} if type(self.named(owner)) in (list, dict, set) else set()
            for name in changed:
                self.bind(name, OPAQUE)
        if self._ray_calls and self._calls == self._known_calls:
            self.reading.understood.add(index)
        return None

    def bind(self, name: str, value: Any) -> None:
        self._symbols.pop(name, None)
        if _has_symbols(value):
            self._symbols[name], value = value, OPAQUE
        super().bind(name, value)

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.bind(name, value)
            case ast.Tuple(items) | ast.List(items):
                whole = isinstance(value, tuple | list) and len(value) == len(items)
                for place, item in enumerate(items):
                    self._assign(item, value[place] if whole else _doubted(value))
            case ast.Attribute(owner, name) if self._is_own(settings := self.value(owner)):
                if value is not OPAQUE:
                    setattr(settings, name, value)
                    self._ray_calls += 1
            case _ if (root := root_name(target)) and root not in self._symbols:
                if not path_of(self.named(root)):
                    self.bind(root, OPAQUE)

    def named(self, name: str) -> Any:
        if name in self._symbols:
            return self._symbols[name]
        value = super().named(name)
        symbol = self._symbol(value)
        if symbol is not value and _has_symbols(symbol):
            self._symbols[name] = symbol
        return symbol

    def _symbol(self, value: Any) -> Any:
        """What stands for one of Ray's objects that an earlier cell made."""
        kind = path_of(type(value))
        if is_dataset(value):
            return Pipeline(None if self._why_not else ray_internals.detached(value), self._why_not)
        if type(value) is dict and len(value) < 10 and any(map(is_dataset, value.values())):
            return {key: self._symbol(each) for key, each in value.items()}
        if kind.startswith(("ray.train", "ray.air")) and kind.endswith(("Trainer", "Config")):
            given = ray_internals.arguments_of(value)
            return Made(type(value).__name__, {key: self._symbol(v) for key, v in given.items()})
        return self._settings.get(id(value), value)

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Pipeline):
            is_settings = name == "context" and owner.dataset is not None
            return self._own(owner.dataset.context) if is_settings else OPAQUE
        if self._is_own(owner):
            found = getattr(owner, name)
            return self._own(found) if path_of(type(found)).startswith("ray.data") else found
        return super().attribute(owner, name)

    def _own(self, settings: Any) -> Any:
        self._settings[id(settings)] = settings
        return settings

    def _is_own(self, value: Any) -> bool:
        return self._settings.get(id(value)) is value and value is not None

    def call(self, node: ast.Call) -> Any:
        self._calls += 1
        method = node.func if isinstance(node.func, ast.Attribute) else None
        owner = self.value(method.value) if method else OPAQUE
        args, kwargs = self.arguments(node)
        uses = len(self.reading.uses)
        result = self._of_ray(node, owner, method.attr if method else "", args, kwargs)
        if result is not OPAQUE or len(self.reading.uses) > uses:
            self._ray_calls += 1
            self._known_calls += 1
            return result
        function = self._function(node, owner)
        result = self.apply(function, args, kwargs)
        self._known_calls += result is not OPAQUE or function in (print, enumerate)
        return result

    def _function(self, node: ast.Call, owner: Any) -> Any:
        try:
            if isinstance(node.func, ast.Attribute):
                return self.attribute(owner, node.func.attr)
            return self.value(node.func) if isinstance(node.func, ast.Name) else OPAQUE
        except AttributeError:
            return OPAQUE

    def _of_ray(
        self, node: ast.Call, owner: Any, method: str, args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        if isinstance(owner, Pipeline):
            return self._method(node, owner, method, args, kwargs)
        if isinstance(owner, Made) and method == "fit":
            self._use("train", "fit", node, trainer=owner)
        elif self.trusted and method == "get_current" and path_of(owner).endswith(".DataContext"):
            return self._current
        elif self._is_own(owner) and method == "copy" and not is_opaque([args, kwargs]):
            return self._own(owner.copy(*args, **kwargs))
        function = self._function(node, owner)
        path = path_of(function)
        name = path.rpartition(".")[2]
        if path.startswith("ray.data.") and name.startswith(("read_", "range", "from_")):
            return self._source(node, function, name, args, kwargs)
        if path.startswith(("ray.train.", "ray.air.")) and name.endswith(("Trainer", "Config")):
            return self._made(node, name, args, kwargs)
        is_settings = path.startswith("ray.data.") and name in _SETTINGS
        if self.trusted and (is_settings or _is_datasource(function)):
            lacks = is_opaque([args, kwargs]) or self.missing_from(function)
            return OPAQUE if lacks else function(*args, **kwargs)
        return OPAQUE

    def _made(self, node: ast.Call, name: str, args: list[Any], kwargs: dict[str, Any]) -> Made:
        first = {"ScalingConfig": "num_workers", "DataConfig": "datasets_to_split"}
        given = dict(zip([first.get(name, "train_loop_per_worker")], args, strict=False)) | kwargs
        loops = [
            *node.args[:1],
            *(k.value for k in node.keywords if k.arg == "train_loop_per_worker"),
        ]
        if loops and (definition := self.definitions.get(getattr(loops[0], "id", ""))):
            given["definition"] = definition
        return Made(name, given, node)

    def _source(
        self, node: ast.Call, function: Any, name: str, args: list[Any], kwargs: dict[str, Any]
    ) -> Pipeline:
        if name not in _PUTS:
            why = f"memguard doesn't try `{name}`" if name.startswith("from_") else ""
            return self._built(Pipeline(why=self._why_not or why), node, function, args, kwargs)
        sample, times, size = _sample(args[0] if args else OPAQUE)
        args = [sample, *args[1:]]
        built = self._built(Pipeline(why=self._why_not), node, function, args, kwargs)
        if built.dataset is not None:
            self.reading.stand_ins[ray_internals.identity(built.dataset)] = times
        if name != "from_items":
            self._use("put", name, node, built, size=size)
        return built

    def _method(
        self, node: ast.Call, owner: Pipeline, name: str, args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        if any(isinstance(function, type) for function in [*args[:1], kwargs.get("fn")]):
            self.reading.actor_calls.add(node)
        if name.endswith("train_test_split") and args:
            kwargs = {"test_size": args[0], **kwargs}
        if name in _SHUFFLES:
            self._use("shuffle", name, node, owner, arguments=kwargs)
        if name == "groupby":
            return replace(owner, dataset=None, why=owner.why or "memguard doesn't try `groupby`")
        if name in _LAZY or name in _SHUFFLES or name == "map_groups":
            return self._built(owner, node, getattr(owner.dataset, name, None), args, kwargs)
        if name in _STORES:
            self._use("store", name, node, owner, arguments=kwargs)
            owner = replace(owner, stored=True, calls=(*owner.calls, node))
        if name.endswith("train_test_split"):
            test = kwargs.get("test_size")
            test = test if type(test) is float else 0.0
            return tuple(replace(owner, share=owner.share * share) for share in (1 - test, test))
        if name == "materialize":
            return owner
        if name in _FETCHES:
            self._use("fetch", name, node, owner)
        elif name in _STREAMS or name.startswith(("iter_", "write_")):
            self._use("stream", name, node, owner, arguments=kwargs)
        return OPAQUE

    def _built(
        self, base: Pipeline, node: ast.Call, function: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> Pipeline:
        given = [*args, *kwargs.values()]
        others = [each for each in given if isinstance(each, Pipeline)]
        why = base.why or next((other.why for other in others if other.why), "")
        if not why and is_opaque(given):
            why = f"an argument on line {{{node.lineno}}} isn't known until the cell runs"
        if not why and (name := next(filter(None, map(self.missing_from, given)), "")):
            why = f"a function needs `{name}`, which isn't known until the cell runs"
        dataset = None
        try:
            args = [each.dataset if isinstance(each, Pipeline) else each for each in args]
            dataset = None if why else function(*args, **kwargs)
        except Exception as error:
            why = f"line {{{node.lineno}}} raises {type(error).__name__}: {str(error)[:200]}"
        return replace(base, dataset=dataset, why=why, calls=(*base.calls, node))

    def _use(
        self, kind: Kind, name: str, node: ast.Call, pipeline: Pipeline | None = None, **rest: Any
    ) -> None:
        pipeline = pipeline or Pipeline()
        if pipeline.dataset is not None:
            # Later lines may change its settings.
            pipeline = replace(pipeline, dataset=ray_internals.detached(pipeline.dataset))
        self.reading.uses.append(Use(self._index, kind, name, node, pipeline, **rest))


def loop_of(trainer: Made) -> ast.AST | None:
    """The function that each of a trainer's workers runs."""
    function = trainer.arguments.get("train_loop_per_worker")
    found: ast.AST | None = trainer.arguments.get("definition")
    return found or (definition_of(function) if function and is_own(function) else None)


def _has_symbols(value: Any) -> bool:
    if type(value) in (list, tuple, dict) and len(value) < 100:
        return any(map(_has_symbols, value.values() if type(value) is dict else value))
    return isinstance(value, Pipeline | Made)


def _doubted(value: Any) -> Any:
    if isinstance(value, Pipeline):
        why = value.why or "it is built in a branch or a loop"
        return replace(value, dataset=None, why=why)
    return OPAQUE


def _is_datasource(value: Any) -> bool:
    base = getattr(sys.modules.get("ray.data"), "Datasource", None)
    return base is not None and isinstance(value, type) and issubclass(value, base)


def _sample(data: Any) -> tuple[Any, float, int | None]:
    """The first rows of a table or array, how many times more there are, and the whole's bytes."""
    if type(data) is list:
        small = len(data) <= _SAMPLED_ITEMS and all(sys.getsizeof(x) < 1000 for x in data[:100])
        return data if small and not any(hasattr(x, "shape") for x in data[:1]) else OPAQUE, 1, None
    library = type(data).__module__.partition(".")[0]
    if library not in ("pandas", "numpy", "pyarrow") or not len(data):
        return OPAQUE, 1, None

    def size_of(part: Any) -> int:
        return int(part.memory_usage(deep=True).sum() if library == "pandas" else part.nbytes)

    head = data.iloc if library == "pandas" else data
    first = head[:1000]
    sample = head[: max(1, int(_SAMPLED_BYTES * len(first) / max(size_of(first), 1)))]
    times = len(data) / len(sample)
    return sample, times, round(size_of(sample) * times)
