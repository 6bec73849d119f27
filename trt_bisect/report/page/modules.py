"""The layer table, folded into the tree of modules. Its size does not grow with the model's."""

import heapq
import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from trt_bisect.report.layers import Layer
from trt_bisect.report.page.chart import interest

_MOST_ROWS, _MOST_CHILDREN, _MOST_LAYERS, _DEEPEST = 400, 40, 8, 16


@dataclass(eq=False)
class Module:
    name: str
    worst: Layer
    error: float | None = None
    """The largest own error within it."""
    count: int = 0
    children: dict[str, "Module"] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    hidden: int = 0
    """How many of its children and layers are left out."""

    @property
    def is_open(self) -> bool:
        return self.worst.is_culprit or self.worst.is_suspect


def module_tree(layers: Sequence[Layer]) -> Module | None:
    """None unless some layer that was judged by itself is in a submodule."""
    if not any(layer.module and layer.own_error is not None for layer in layers):
        return None
    root, ranks = Module("The model", layers[0]), {id(x): interest(x) for x in layers}
    for layer in layers:
        path = layer.module.split(".", _DEEPEST) if layer.module else []

        def child(parent: Module, name: str, first: Layer = layer) -> Module:
            if name not in parent.children:
                parent.children[name] = Module(name, first)
            return parent.children[name]

        for module in itertools.accumulate(path, child, initial=root):
            module.count += 1
            if ranks[id(layer)] > ranks[id(module.worst)]:
                module.worst = layer
            if layer.own_error is not None:
                module.error = max(module.error or 0.0, layer.own_error)
        module.layers.append(layer)
    _prune(root)
    return root


def _prune(root: Module) -> None:
    """The way to a fault gets its rows first, and then the outer modules do."""
    waiting, left = deque([root]), _MOST_ROWS
    while waiting:
        module = waiting.popleft()
        total, room = len(module.children) + len(module.layers), max(left, 0)
        ranked = sorted(module.children.values(), key=lambda x: interest(x.worst), reverse=True)
        kept = ranked[: min(_MOST_CHILDREN, room)]
        worst = set(map(id, heapq.nlargest(min(_MOST_LAYERS, room), module.layers, key=interest)))
        module.children = {name: x for name, x in module.children.items() if x in kept}
        module.layers = [layer for layer in module.layers if id(layer) in worst]
        left -= len(kept) + len(worst)
        module.hidden = total - len(kept) - len(worst)
        waiting.extendleft(each for each in reversed(kept) if each.is_open)
        waiting.extend(each for each in kept if not each.is_open)
