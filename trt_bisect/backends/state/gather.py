"""List the state of the user's modules that a function may read."""

import dis
import enum
import functools
import inspect
import io
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from trt_bisect.backends.state.slots import Slot, Step, is_plumbing, outline, wrapped_parts

# With these, code can read a name that it does not spell out.
_READS_ANY_NAME = {"getattr", "globals", "vars", "__dict__", "attrgetter", "eval"}
_PLAIN_KEYS = (str, bytes, int, float, tuple, type, enum.Enum)
_STANDARD_LIBRARY = Path(inspect.__file__).parent
_NEVER_THE_USERS = ("__main__", "trt_bisect", "polygraphy")


class Watcher(cloudpickle.CloudPickler):  # type: ignore[misc]
    """A pickler that shows each function, class, module and instance that it meets."""

    def __init__(self, file: io.BytesIO, meet: Callable[[Any], None]) -> None:
        super().__init__(file)
        self._meet = meet

    def reducer_override(self, value: object) -> object:
        self._meet(value)
        return super().reducer_override(value)


def gather(
    root: object, functions: Iterable[object], pickler: type[Watcher] = Watcher
) -> tuple[bytes, list[Slot]]:
    """Pickle `root`, and list the slots that its code can reach, each after the one that holds it.

    The packages of `functions` count as the user's own, wherever they are installed.
    """
    walk = _Walk({defining_module(each).partition(".")[0] for each in functions}, pickler)
    pickled = walk.pickle(root)
    walk.finish()
    return pickled, walk.slots


def defining_module(function: Any) -> str:
    """Name the module that has the code of a function, a method, a partial or a callable."""
    inner = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    return str(getattr(inner if inspect.isroutine(inner) else type(inner), "__module__", ""))


class _Walk:
    def __init__(self, packages: set[str], pickler: type[Watcher]) -> None:
        self._packages, self._pickler = packages, pickler
        self.slots: list[Slot] = []
        self._wanted: deque[tuple[str, str]] = deque()
        self._globals: set[tuple[str, str]] = set()
        self._modules: dict[str, None] = {}
        """Those that the code holds as objects, so that any attribute name may be one of theirs."""
        self._attributes: set[str] = set()
        self._scanned: set[CodeType] = set()
        self._aliases: dict[int, tuple[int, object]] = {}  # Held, so that no id is used again.

    def pickle(self, value: object) -> bytes:
        self._pickler(file := io.BytesIO(), self._meet).dump(value)
        return file.getvalue()

    def finish(self) -> None:
        """Visit globals until they lead to no more."""
        while True:
            for module in self._modules:
                reads_any = not self._attributes.isdisjoint(_READS_ANY_NAME)
                for name in vars(sys.modules[module]):
                    if name in self._attributes or reads_any:
                        self._want(module, name)
            if not self._wanted:
                return
            while self._wanted:
                module, name = self._wanted.popleft()
                self._visit(module, (Step("vars", name),), vars(sys.modules[module])[name])

    def _is_users(self, module: object) -> bool:
        file = getattr(sys.modules.get(str(module)), "__file__", None)
        package = str(module).partition(".")[0]
        if not file or package in _NEVER_THE_USERS:
            return False
        if {"site-packages", "dist-packages"}.intersection(Path(file).parts):
            return package in self._packages
        return not Path(file).is_relative_to(_STANDARD_LIBRARY)

    def _want(self, module: str, name: str) -> None:
        is_new = (module, name) not in self._globals and not _is_special(name)
        if is_new and self._is_users(module) and name in vars(sys.modules[module]):
            self._globals.add((module, name))
            self._wanted.append((module, name))

    def _meet(self, value: Any) -> None:
        """Queue the globals that a value leads to."""
        if isinstance(value, ModuleType) and self._is_users(value.__name__):
            self._modules[value.__name__] = None
        if isinstance(value, FunctionType):
            self._scan(value.__code__, value.__globals__)
        if isinstance(value, type | FunctionType) or wrapped_parts(value):
            # A pickle has only the name of such a value, and so do its bases.
            for each in value.__mro__ if isinstance(value, type) else [value]:
                name = getattr(each, "__qualname__", "").partition(".")[0]
                self._want(getattr(each, "__module__", ""), name)

    def _scan(self, code: CodeType, scope: dict[str, Any]) -> None:
        module = scope.get("__name__", "__main__")
        if code in self._scanned or not (module == "__main__" or self._is_users(module)):
            return
        self._scanned.add(code)
        self._attributes.update(code.co_names)
        if {"globals", "eval"}.intersection(code.co_names):
            self._meet(sys.modules[module])
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._want(module, instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                for name in _import_may_mean(instruction.argval, scope.get("__package__") or ""):
                    self._meet(sys.modules.get(name))
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._scan(constant, scope)
            elif isinstance(constant, str):  # As in sys.modules["config"].
                self._meet(sys.modules.get(constant))

    def _visit(self, module: str, steps: tuple[Step, ...], value: Any) -> None:
        """List a value whole if that can be done, and else part by part."""
        self._meet(value)
        try:
            pickled = self.pickle(value)
        except Exception:  # Each type has its own way to refuse.
            pickled = None
        is_seen = id(value) in self._aliases
        alias, _ = self._aliases.setdefault(id(value), (len(self._aliases), value))
        parts = self._parts_of_code(value)
        if parts is None and pickled is None:
            parts = self._parts_of_data(value)
        is_whole = parts is None and pickled is not None
        shape = None if is_whole else outline(value, with_settings=parts is None)
        keys = tuple(value) if parts is not None and isinstance(value, dict) else None
        self.slots.append(Slot(module, steps, pickled, shape, keys, alias))
        for further in () if is_seen else parts or ():
            try:
                part = functools.reduce(lambda owner, step: step.read(owner), further, value)
            except ValueError:  # An empty cell.
                continue
            self._visit(module, (*steps, *further), part)

    def _parts_of_code(self, value: Any) -> list[tuple[Step, ...]] | None:
        """Give the ways into a function or class of the user's, whose pickle is only a name."""
        if isinstance(value, FunctionType) and self._is_users(value.__globals__.get("__name__")):
            cells = range(len(value.__closure__ or ()))
            closure, contents = Step("attribute", "__closure__"), Step("attribute", "cell_contents")
            return [
                *((Step("attribute", name),) for name in ("__defaults__", "__kwdefaults__")),
                *((closure, Step("item", index), contents) for index in cells),
                *((Step("vars", name),) for name in vars(value) if not _is_special(name)),
            ]
        if isinstance(value, type) and self._is_users(value.__module__):
            return [
                (Step("vars", x),) for x, each in vars(value).items() if _is_state(value, x, each)
            ]
        return [(Step("attribute", name),) for name in wrapped_parts(value)] or None

    def _parts_of_data(self, value: Any) -> list[tuple[Step, ...]] | None:
        """Give the ways into a holder of something that cannot be pickled. None if it is opaque."""
        if isinstance(value, dict) and all(isinstance(key, _PLAIN_KEYS) for key in value):
            return [(Step("item", key),) for key in value]
        if isinstance(value, list | tuple):
            return [(Step("item", index),) for index in range(len(value))]
        if isinstance(value, functools.partial):
            return [(Step("attribute", name),) for name in ("func", "args", "keywords")]
        if inspect.ismethod(value):
            return [(Step("attribute", name),) for name in ("__func__", "__self__")]
        self._meet(kind := type(value))
        # Another library's object may have copied its attributes into compiled code.
        is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
        is_open = (is_standard and not is_plumbing(value)) or self._is_users(kind.__module__)
        if is_open and hasattr(value, "__dict__") and not inspect.isroutine(value):
            return [(Step("vars", name),) for name in vars(value)]
        return None


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_state(owner: type, name: str, value: object) -> bool:
    """Tell a class's methods and data from what Python itself keeps in it."""
    if isinstance(value, FunctionType) or wrapped_parts(value):
        return True
    is_machinery = _is_special(name) or name == "_abc_impl" or issubclass(owner, enum.Enum)
    return not is_machinery and not inspect.isdatadescriptor(value)


def _import_may_mean(name: str, package: str) -> Iterator[str]:
    """Yield the modules that an import inside a function may give, be it absolute or relative."""
    parts = package.split(".")
    for start in (parts[:count] for count in range(len(parts) + 1)):
        yield ".".join(filter(None, [*start, name]))
    yield name.partition(".")[0]
