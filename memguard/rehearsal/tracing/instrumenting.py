"""Rewrites code so that each call, operator, subscript and loop goes through the tracer."""

from __future__ import annotations

import ast
import copy
import types
from typing import Any

from memguard.cells.functions import REHEARSED_FILE, definition_of
from memguard.cells.parsing import why_not_python
from memguard.rehearsal.loops import waiting
from memguard.rehearsal.model.sites import TRACER, Site
from memguard.rehearsal.tracing import bodies, handlers
from memguard.words import names

# These look at their caller's frame.
_FRAME_BOUND = names("super locals globals vars dir eval exec")
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod",
    ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and",
    ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "lshift", ast.RShift: "rshift",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.Invert: "invert", ast.USub: "neg",
}  # fmt: skip


class Instrumenter(ast.NodeTransformer):
    """Wraps expressions in calls of the tracer, which name them by their index in ``sites``."""

    def __init__(
        self, sites: list[Site], home: str = "", statements: dict[int, int] | None = None
    ) -> None:
        self._sites = sites
        self._home = home
        # From the id of a statement of the cell to its index.
        self._statements = statements or {}
        self._in_function = False
        self._loops = 0

    def visit(self, node: ast.AST) -> Any:
        index = self._statements.get(id(node))
        instrumented = super().visit(node)
        if index is None:
            return instrumented
        marker = ast.Expr(_tracer("statement", ast.Constant(index)))
        return [ast.copy_location(marker, node), instrumented]

    def _traced(self, method: str, node: Any, *arguments: ast.expr, **traits: Any) -> ast.Call:
        span = (node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)
        self._sites.append(Site(self._home, span, method, **traits))
        call = _tracer(method, ast.Constant(len(self._sites) - 1), *arguments)
        return ast.copy_location(call, node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if reason := why_not_python(node):
            return _halt(reason)
        if isinstance(node.func, ast.Name) and node.func.id in _FRAME_BOUND:
            if node.func.id in ("eval", "exec"):
                return _halt(f"it uses `{node.func.id}`")
            self.generic_visit(node)
            return node
        if isinstance(node.func, ast.Attribute):
            node.func.value = self.visit(node.func.value)
        else:
            node.func = self.visit(node.func)
        call = self._traced("call", node, node.func, *(self.visit(arg) for arg in node.args))
        call.keywords = [self.visit(keyword) for keyword in node.keywords]
        return call

    def _operation(self, node: ast.AST, name: str, *operands: ast.expr) -> ast.Call:
        unnamed = ast.BinOp | ast.Call | ast.UnaryOp | ast.Compare
        temporaries = tuple(isinstance(operand, unnamed) for operand in operands)
        visited = [self.visit(operand) for operand in operands]
        return self._traced("operate", node, ast.Constant(name), *visited, temporaries=temporaries)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return self._operation(node, _OPERATORS[type(node.op)], node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if type(node.op) not in _OPERATORS or isinstance(node.operand, ast.Constant):
            return self.generic_visit(node)
        return self._operation(node, _OPERATORS[type(node.op)], node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1 or type(node.ops[0]) not in _OPERATORS:
            return self.generic_visit(node)
        return self._operation(node, _OPERATORS[type(node.ops[0])], node.left, *node.comparators)

    def _key(self, node: ast.Subscript) -> ast.expr:
        return ast.Subscript(_tracer_attribute("key"), self.visit(node.slice), ast.Load())

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        if isinstance(node.ctx, ast.Load):
            return self._traced("item", node, self.visit(node.value), self._key(node))
        node.value = self._traced("target", node, self.visit(node.value))
        node.slice = self.visit(node.slice)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr.startswith("__") and not node.attr.endswith("__"):
            return self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            return self._traced("attribute", node, self.visit(node.value), ast.Constant(node.attr))
        node.value = self._traced("target", node, self.visit(node.value))
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        name, target = "i" + _OPERATORS[type(node.op)], node.target
        if isinstance(target, ast.Subscript):
            parts = (self.visit(target.value), self._key(target), ast.Constant(name))
            update = self._traced("update", node, *parts, self.visit(node.value))
            return ast.copy_location(ast.Expr(update), node)
        current = copy.deepcopy(target)
        current.ctx = ast.Load()
        value = self._operation(node, name, current, node.value)
        return ast.copy_location(ast.Assign([self.visit(target)], value), node)

    def visit_For(self, node: ast.For) -> ast.AST:
        inside = [inner for part in node.body for inner in ast.walk(part)]
        watched = [_thunk_of(ast.Name(name, ast.Load())) for name in bodies.changed_names(inside)]
        traits = {
            "breaks": any(isinstance(inner, ast.Break | ast.Return) for inner in inside),
            "collects": tuple(
                self._statements[id(inner)]
                for inner in inside
                if id(inner) in self._statements and bodies.is_an_append(inner)
            ),
            "drains": bodies.drains(inside),
            "stores": any(bodies.is_stored_by_name(inner) for inner in inside),
            "produces": any(isinstance(inner, ast.Yield) for inner in inside),
        }
        place = node.iter
        self._visit_loop(node)
        node.iter = self._traced("loop", place, node.iter, *watched, **traits)
        return node

    def _visit_loop(self, node: ast.For | ast.While) -> None:
        may_wait = waiting.ends_by_a_call(node)
        self._loops += 1
        self.generic_visit(node)
        self._loops -= 1
        if may_wait:
            is_while = ast.Constant(isinstance(node, ast.While))
            node.body.insert(0, ast.Expr(self._traced("may_wait", node, is_while)))

    def _jump(self, node: ast.stmt) -> ast.stmt:
        """End the rehearsal at a `break` or `continue` that leaves a guarded block."""
        leave = ast.Expr(_tracer("leave", ast.Constant(None)))
        return node if self._loops else ast.copy_location(leave, node)

    visit_Break = visit_Continue = _jump

    def visit_If(self, node: ast.If) -> ast.AST:
        is_large = [
            ast.Constant(bodies.may_be_large(branch)) for branch in (node.body, node.orelse)
        ]
        self.generic_visit(node)
        if any(branch.value for branch in is_large):
            node.test = _tracer("branch", _tracer("conditions"), node.test, *is_large)
        return node

    def _handling(self, node: ast.Try | ast.With) -> ast.AST:
        catches = handlers.catches_memory_errors(node)
        self.generic_visit(node)
        if catches:
            block = ast.With([ast.withitem(_tracer("catching"))], node.body)
            node.body = [ast.copy_location(block, node)]
        return node

    visit_Try = visit_With = _handling

    def visit_While(self, node: ast.While) -> ast.AST:
        self._visit_loop(node)
        node.body.insert(0, ast.Expr(self._traced("again", node)))
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        place = node.iter
        self.generic_visit(node)
        if not node.is_async:
            node.iter = self._traced("loop", place, node.iter, produces=True)
        return node

    def _comprehension(self, node: ast.expr) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node, ast.SetComp):
            node.elt = _tracer("drawn", node.elt)
        elif isinstance(node, ast.DictComp):
            node.key = _tracer("drawn", node.key)
        keyed = ast.Constant(not isinstance(node, ast.ListComp))
        return self._traced("built", node, _tracer("begin_building", keyed), node)

    visit_ListComp = visit_SetComp = visit_DictComp = _comprehension

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer, self._in_function = self._in_function, True
        node.returns = None
        self.generic_visit(node)
        self._in_function = outer
        return node

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.value = node.value and self.visit(node.value)
        node.target = self.visit(node.target)
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        pattern, node.pattern = node.pattern, ast.MatchAs()
        self.generic_visit(node)
        node.pattern = pattern
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        # What holds for the data needn't hold for a sample.
        return ast.copy_location(ast.Expr(self.visit(node.test)), node)

    def visit_Return(self, node: ast.Return) -> ast.AST:
        self.generic_visit(node)
        if self._in_function:
            return node
        return ast.copy_location(ast.Expr(_tracer("leave", node.value or ast.Constant(None))), node)

    def visit_Await(self, node: ast.Await) -> ast.expr:
        match node.value:
            case ast.Call(ast.Attribute(ast.Name("asyncio"), "sleep") | ast.Name("sleep")):
                return ast.Constant(None)
        return _halt("it awaits a result")

    def _asynchronous(self, node: ast.stmt) -> ast.stmt:
        return ast.copy_location(ast.Expr(_halt("it awaits a result")), node)

    visit_AsyncFor = visit_AsyncWith = _asynchronous


def _tracer_attribute(name: str) -> ast.Attribute:
    return ast.Attribute(ast.Name(TRACER, ast.Load()), name, ast.Load())


def _tracer(method: str, *arguments: ast.expr) -> ast.Call:
    return ast.Call(_tracer_attribute(method), list(arguments), [])


def _halt(reason: str) -> ast.Call:
    return _tracer("halt", ast.Constant(reason))


def _thunk_of(node: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), node)


def instrumented_function(
    function: types.FunctionType, tracer: object, sites: list[Site]
) -> types.FunctionType | None:
    """A function from an earlier cell or the user's project, rebuilt to call the tracer."""
    definition = definition_of(function)
    if definition is None:
        return None
    if isinstance(definition, ast.FunctionDef):
        definition.decorator_list = []
    definition.args.defaults = []
    definition.args.kw_defaults = [None] * len(definition.args.kwonlyargs)
    instrumented = Instrumenter(sites, function.__qualname__).visit(definition)
    if isinstance(instrumented, ast.FunctionDef):
        # Under its own name it would hide the global one from a recursive call.
        instrumented.name = "rehearsed"
    # An enclosing function makes the tracer and the closure's variables free names.
    free = function.__code__.co_freevars
    outer: Any = ast.parse(f"def outer({', '.join((TRACER, *free))}): pass")
    outer.body[0].body = [
        instrumented if isinstance(instrumented, ast.stmt) else ast.Expr(instrumented)
    ]
    code = compile(ast.fix_missing_locations(outer), REHEARSED_FILE, "exec")
    for _ in range(2):
        code = next(const for const in code.co_consts if isinstance(const, types.CodeType))
    cells = dict(zip(free, function.__closure__ or (), strict=True))
    cells[TRACER] = types.CellType(tracer)
    closure = tuple(cells[name] for name in code.co_freevars)
    rebuilt = types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, closure
    )
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    return rebuilt
