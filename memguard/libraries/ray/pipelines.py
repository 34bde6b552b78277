"""Reads a cell for the Ray Data pipelines that it builds, and the steps that run them.

Building a pipeline is lazy, so that much is done for real, where the user has allowed it.
"""

from __future__ import annotations

import ast
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from memguard.cells.bindings import DEFINITIONS, binds_or_changes, root_name
from memguard.cells.evaluator import OPAQUE
from memguard.cells.functions import definition_of, is_own
from memguard.cells.parsing import Cell
from memguard.libraries.ray import built_in_training, compat
from memguard.libraries.ray.probe_values import ProbeValues, is_opaque, path_of
from memguard.libraries.ray.stages import is_dataset
from memguard.words import names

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
class RayPipeline:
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
class TrainObject:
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
    pipeline: RayPipeline = RayPipeline()
    arguments: dict[str, Any] = field(default_factory=dict)
    # Of the data that is put in the store.
    size: int | None = None
    trainer: TrainObject | None = None


@dataclass
class CellPipelines:
    """The pipelines that a cell runs, and which of its statements do nothing else."""

    uses: list[Use] = field(default_factory=list)
    # The statements in which nothing happens but Ray's work and plain arithmetic.
    understood: set[int] = field(default_factory=set)
    stand_ins: dict[int, float] = field(default_factory=dict)
    # The maps whose function is a class, and so runs in actors.
    actor_calls: set[ast.Call] = field(default_factory=set)
    # The trainers that lack a function which this Ray needs.
    rejected_trainers: list[TrainObject] = field(default_factory=list)
    # The name that the cell has for the `ray` module, if it has one.
    ray_name: str = ""


def read_cell(cell: Cell, namespace: dict[str, Any], why_not: str) -> CellPipelines:
    """Pipelines are built unless there is a reason ``why_not``."""
    reader = _Reader(namespace, why_not)
    with nullcontext() if why_not else reader.own_settings():
        for index, statement in enumerate(cell.statements):
            reader.read(index, statement, certain=statement in cell.tree.body)
    if path_of(reader.named("ray")) == "ray":
        reader.reading.ray_name = "ray"
    return reader.reading


class _Reader(ProbeValues):
    """Evaluates a cell's statements in order, and records their uses of Ray."""

    def __init__(self, namespace: dict[str, Any], why_not: str) -> None:
        super().__init__(namespace, trusted=not why_not)
        self.reading = CellPipelines()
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
            value = values[-1] if certain else _uncertain(values[-1])
            for target in filter(None, targets):
                self._assign(target, value)
        elif isinstance(statement, ast.Delete):
            for target in statement.targets:
                self._assign(target, OPAQUE)
        else:
            heads = [*filter(None, targets), *getattr(statement, "items", ())]
            changed = {name for head in heads for name in binds_or_changes(head)}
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
                    self._assign(item, value[place] if whole else _uncertain(value))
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
            return RayPipeline(None if self._why_not else compat.detached(value), self._why_not)
        if type(value) is dict and len(value) < 10 and any(map(is_dataset, value.values())):
            return {key: self._symbol(each) for key, each in value.items()}
        if kind.startswith(("ray.train", "ray.air")) and kind.endswith(("Trainer", "Config")):
            given = compat.arguments_of(value)
            return TrainObject(
                type(value).__name__, {key: self._symbol(v) for key, v in given.items()}
            )
        return self._settings.get(id(value), value)

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, RayPipeline):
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
        if isinstance(owner, RayPipeline):
            return self._method(node, owner, method, args, kwargs)
        if isinstance(owner, TrainObject) and method == "fit":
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
            return self._train_object(node, path, args, kwargs)
        is_settings = path.startswith("ray.data.") and name in _SETTINGS
        if self.trusted and (is_settings or _is_datasource(function)):
            lacks = is_opaque([args, kwargs]) or self.missing_from(function)
            return OPAQUE if lacks else function(*args, **kwargs)
        return OPAQUE

    def _train_object(
        self, node: ast.Call, path: str, args: list[Any], kwargs: dict[str, Any]
    ) -> TrainObject:
        name = path.rpartition(".")[2]
        first = {"ScalingConfig": "num_workers", "DataConfig": "datasets_to_split"}
        given = dict(zip([first.get(name, "train_loop_per_worker")], args, strict=False)) | kwargs
        loops = [
            *node.args[:1],
            *(k.value for k in node.keywords if k.arg == "train_loop_per_worker"),
        ]
        if loops and (definition := self.definitions.get(getattr(loops[0], "id", ""))):
            given["definition"] = definition
        made = TrainObject(name, given, node)
        if "label_column" in given and not loops and compat.needs_function(path):
            self.reading.rejected_trainers.append(made)
        return made

    def _source(
        self, node: ast.Call, function: Any, name: str, args: list[Any], kwargs: dict[str, Any]
    ) -> RayPipeline:
        if name not in _PUTS:
            why = f"memguard doesn't try `{name}`" if name.startswith("from_") else ""
            return self._built(RayPipeline(why=self._why_not or why), node, function, args, kwargs)
        sample, times, size = _sample(args[0] if args else OPAQUE)
        args = [sample, *args[1:]]
        built = self._built(RayPipeline(why=self._why_not), node, function, args, kwargs)
        if built.dataset is not None:
            self.reading.stand_ins[compat.identity(built.dataset)] = times
        if name != "from_items":
            self._use("put", name, node, built, size=size)
        return built

    def _method(
        self, node: ast.Call, owner: RayPipeline, name: str, args: list[Any], kwargs: dict[str, Any]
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
        self,
        base: RayPipeline,
        node: ast.Call,
        function: Any,
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> RayPipeline:
        given = [*args, *kwargs.values()]
        others = [each for each in given if isinstance(each, RayPipeline)]
        why = base.why or next((other.why for other in others if other.why), "")
        if not why and is_opaque(given):
            why = f"an argument on line {{{node.lineno}}} isn't known until the cell runs"
        if not why and (name := next(filter(None, map(self.missing_from, given)), "")):
            why = f"a function needs `{name}`, which isn't known until the cell runs"
        dataset = None
        try:
            args = [each.dataset if isinstance(each, RayPipeline) else each for each in args]
            dataset = None if why else function(*args, **kwargs)
        except Exception as error:
            why = f"line {{{node.lineno}}} raises {type(error).__name__}: {str(error)[:200]}"
        return replace(base, dataset=dataset, why=why, calls=(*base.calls, node))

    def _use(
        self,
        kind: Kind,
        name: str,
        node: ast.Call,
        pipeline: RayPipeline | None = None,
        **rest: Any,
    ) -> None:
        pipeline = pipeline or RayPipeline()
        if pipeline.dataset is not None:
            # Later lines may change its settings.
            pipeline = replace(pipeline, dataset=compat.detached(pipeline.dataset))
        self.reading.uses.append(Use(self._index, kind, name, node, pipeline, **rest))


def loop_of(trainer: TrainObject) -> ast.AST | None:
    """The function that each of a trainer's workers runs."""
    function = trainer.arguments.get("train_loop_per_worker")
    if function is None or compat.is_built_in(function):
        source = built_in_training.function_for(trainer.kind)
        return ast.parse(source) if source else None
    found: ast.AST | None = trainer.arguments.get("definition")
    return found or (definition_of(function) if is_own(function) else None)


def _has_symbols(value: Any) -> bool:
    if type(value) in (list, tuple, dict) and len(value) < 100:
        return any(map(_has_symbols, value.values() if type(value) is dict else value))
    return isinstance(value, RayPipeline | TrainObject)


def _uncertain(value: Any) -> Any:
    if isinstance(value, RayPipeline):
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
