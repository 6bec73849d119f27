"""Find the names that Python source would ask of one release's bindings, and that those lack.

Conditions on the release, such as `hasattr(config, "x")` and `is_legacy(trt)`, are decided with
the real bindings. Code that they rule out is passed over, and so is what only such code calls.

An object's class comes from the bindings' own signatures, or else from the variable's name. Where
neither tells, the attribute must exist somewhere: in the bindings, in our classes, in NumPy or in
the standard library.
"""

import ast
import inspect
import re
import sys
from collections import defaultdict
from pathlib import Path
from types import NoneType
from typing import NamedTuple

_BY_NAME = {
    "builder": "Builder",
    "network": "INetworkDefinition",
    "config": "IBuilderConfig",
    "parser": "OnnxParser",
    "layer": "ILayer",
    "tensor": "ITensor",
    "runtime": "Runtime",
    "engine": "ICudaEngine",
    "context": "IExecutionContext",
}
_LEAVES = (ast.Return, ast.Raise, ast.Continue, ast.Break)
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


class Unit(NamedTuple):
    """A function, a class without its private methods, or one of those."""

    name: str
    body: list
    namespace: dict
    """Of its module."""


class Use(NamedTuple):
    module: str
    unit: str
    name: str
    line: int


def lacking(trt, modules):
    """List the uses that would fail. `modules` has the source and the namespace of each."""
    units = [x for source, namespace in modules for x in _units(ast.parse(source), namespace)]
    mentioned = {name for unit in units for name in _mentions(unit.body)}
    anywhere = _known_names(trt)
    readers, wanted = {}, {unit.name for unit in units} - mentioned
    while fresh := [n for n, unit in enumerate(units) if unit.name in wanted and n not in readers]:
        for number in fresh:
            readers[number] = _Reader(trt, units[number], anywhere)
            wanted |= readers[number].mentions
    ours = defaultdict(set)
    for unit in (reader.unit for reader in readers.values()):
        ours[unit.name] |= {unit.name, *_members(unit.body)}
    all_ours = set().union(*ours.values())
    return sorted(
        {
            use
            for reader in readers.values()
            for use, namesake in reader.doubts
            if use.name not in (all_ours if namesake is None else ours[namesake])
        }
    )


def _units(tree, namespace):
    yield Unit("<module>", [x for x in tree.body if not isinstance(x, _DEFINITIONS)], namespace)
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            private = [x for x in node.body if re.match("_[a-z]", getattr(x, "name", ""))]
            yield Unit(node.name, [x for x in node.body if x not in private], namespace)
            yield from (Unit(each.name, [each], namespace) for each in private)
        elif isinstance(node, ast.FunctionDef):
            yield Unit(node.name, [node], namespace)


def _nodes(body):
    return (node for statement in body for node in ast.walk(statement))


def _mentions(body):
    return {_last_name(node) for node in _nodes(body)}


def _last_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _members(body):
    for node in _nodes(body):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign):
            yield _last_name(node.target)
        elif isinstance(node, ast.Attribute) and _last_name(node.value) == "self":
            yield node.attr


def _known_names(trt):
    """Collect the attributes of every class of the bindings, NumPy and the standard library."""
    packages, names = {*sys.stdlib_module_names, "numpy", trt.__name__}, set()
    classes = {object}
    while classes:
        for each in classes:
            if str(each.__module__).partition(".")[0] in packages:
                names.update(vars(each))
        classes = {child for each in classes for child in type.__subclasses__(each)}
    return names


class _Reader:
    """Reads the code of one unit that can run on this release."""

    def __init__(self, trt, unit, anywhere):
        self.trt, self.unit, self._anywhere = trt, unit, anywhere
        self.mentions, self._values = set(), {}
        self.doubts = []
        """Uses that fail unless our own class of that name has the attribute, or any for None."""
        self._block(unit.body)

    def _block(self, statements):
        """Read statements, and say whether their end cannot be reached."""
        return any(map(self._statement, statements))

    def _statement(self, node):
        if isinstance(node, ast.If):
            return all(list(map(self._block, self._branches(node))))
        if isinstance(node, ast.FunctionDef):
            outer, self._values = self._values, _assigned_once(node) | self._values
            self._block(node.body)
            self._values = outer
            return False
        if isinstance(node, ast.ClassDef):
            methods = [x for x in node.body if isinstance(x, ast.FunctionDef) and x.name[0] != "_"]
            if any(map(self._kind, node.bases)):
                for each in (x for x in methods if not self._is_named(x.name)):
                    self._doubt(each.name, each, "")
        self._parts(node)
        return isinstance(node, _LEAVES)

    def _parts(self, node):
        for _, value in ast.iter_fields(node):
            parts = value if isinstance(value, list) else [value]
            if parts and isinstance(parts[0], ast.stmt):
                self._block(parts)
            else:
                for part in (x for x in parts if isinstance(x, ast.AST)):
                    self._expression(part)

    def _branches(self, node):
        self._expression(node.test)
        truth = self._truth(node.test)
        return [
            x for x, taken in ((node.body, True), (node.orelse, False)) if truth in (taken, None)
        ]

    def _expression(self, node):
        if isinstance(node, ast.IfExp):
            for branch in self._branches(node):
                self._expression(branch)
        elif isinstance(node, ast.BoolOp):
            for each in node.values:
                self._expression(each)
                if self._truth(each) is isinstance(node.op, ast.Or):
                    break
        else:
            self.mentions.add(_last_name(node))
            if isinstance(node, ast.Attribute):
                self._check(node)
            self._parts(node)

    def _check(self, node):
        kind = self._kind(node.value)
        if kind is None:
            if node.attr not in self._anywhere and not self._is_global(node.value):
                self._doubt(node.attr, node, None)
        elif not hasattr(kind, node.attr):
            # A variable called `engine` may also be our own Engine.
            self._doubt(node.attr, node, (_last_name(node.value) or "").strip("_").capitalize())
        elif isinstance(node.ctx, ast.Store) and not getattr(
            getattr(kind, node.attr), "fset", True
        ):
            self._doubt(node.attr, node, "")

    def _doubt(self, name, node, namesake):
        use = Use(self.unit.namespace["__name__"], self.unit.name, name, node.lineno)
        self.doubts.append((use, namesake))

    def _is_named(self, method):
        """Say whether the bindings may call a subclass's method. The base need not list it."""
        return f"{method}\0".encode() in Path(self.trt.tensorrt.__file__).read_bytes()

    def _is_global(self, node):
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id in self.unit.namespace

    def _truth(self, node):
        """Say whether a condition holds on this release, or None if that does not decide it."""
        if isinstance(node, ast.Name) and node.id in self._values:
            return self._truth(self._values[node.id])
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return {True: False, False: True}.get(self._truth(node.operand))
        if isinstance(node, ast.BoolOp):
            decisive, truths = isinstance(node.op, ast.Or), set(map(self._truth, node.values))
            return decisive if decisive in truths else None if None in truths else not decisive
        if name := _asked_for(node, "hasattr"):
            kind = self._kind(node.args[0])
            return hasattr(kind, name) if kind else None if name in self._anywhere else False
        names = {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
        if "trt" in names and names - {"trt"} <= self.unit.namespace.keys():
            try:
                return bool(eval(ast.unparse(node), self.unit.namespace | {"trt": self.trt}))
            except AttributeError:  # It is reported as a use.
                return None
        return None

    def _kind(self, node):
        """Give the module, class or function of the bindings that stands for a value, or None."""
        name, found = (_last_name(node) or "").strip("_"), None
        if name == "trt":
            return self.trt
        if isinstance(node, ast.Name) and node.id in self._values:
            found = self._kind(self._values[node.id])
        elif isinstance(node, ast.Constant) and node.value is None:
            return NoneType
        elif isinstance(node, ast.IfExp):
            return self._kind(node.orelse if self._truth(node.test) is False else node.body)
        elif isinstance(node, ast.Attribute):
            found = self._member(node.value, node.attr)
        elif wanted := _asked_for(node, "getattr"):
            return self._member(node.args[0], wanted)
        elif isinstance(node, ast.Call) and _last_name(node.func) == "type":
            return self._kind(node.args[0])
        elif isinstance(node, ast.Call):
            called = self._kind(node.func)
            return called if inspect.isclass(called) else self._returned(called)
        return found or getattr(self.trt, _BY_NAME.get(name, ""), None)

    def _member(self, owner, name):
        found = None if (kind := self._kind(owner)) is None else getattr(kind, name, None)
        if isinstance(found, property):
            return self._returned(found.fget)
        return found if callable(found) else None

    def _returned(self, function):
        """Read a function's result type from the signature that pybind11 puts in its docstring."""
        found = re.search(
            r"-> tensorrt[\w.]*\.(\w+)$", inspect.getdoc(function) or "", re.MULTILINE
        )
        return found and getattr(self.trt, found[1], None)


def _asked_for(node, function):
    """Give the name in a call such as `hasattr(x, "name")`, or None for any other node."""
    is_call = isinstance(node, ast.Call) and _last_name(node.func) == function
    return node.args[1].value if is_call and isinstance(node.args[1], ast.Constant) else None


def _assigned_once(function):
    """Give the expression of each local variable that has only one."""
    nodes, values = list(ast.walk(function)), {}
    stored = [x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    stored += [x.arg for x in nodes if isinstance(x, ast.arg)]
    for node in (x for x in nodes if isinstance(x, ast.Assign)):
        for target in node.targets:
            are_tuples = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
            pairs = zip(target.elts, node.value.elts, strict=False) if are_tuples else None
            for name, value in pairs or [(target, node.value)]:
                if isinstance(name, ast.Name) and stored.count(name.id) == 1:
                    values[name.id] = value
    return values
