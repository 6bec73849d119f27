"""Where in the user's PyTorch code a node came from, by what the exporters leave in it.

All of it is only text: no file that a model names is opened.
"""

import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

from onnx import NodeProto

_TRACE, _SCOPES = "pkg.torch.onnx.stack_trace", "pkg.torch.onnx.name_scopes"
_FX_NODE = "pkg.torch.onnx.fx_node"
_BATCH_NORM = re.compile(r"target=torch\.ops\.aten\.\w*batch_norm")
_PYTHON_FRAME = re.compile(
    r'^\s*File "(.{1,4096}?)", line (\d{1,9})\b(?:, in (\w+))?', re.MULTILINE
)
_TORCHSCRIPT_FRAME = re.compile(r"^(.{1,4096}?)\((\d{1,9})\): (<?\w+)", re.MULTILINE)
_NOT_THE_USERS = re.compile(
    r"-packages/torch/|(^|/)torch/(_\w+|nn|fx|onnx|export|jit|autograd|amp|utils|functional)\b"
    r"|(^|/)torchvision/ops/|/trt_bisect/pytorch/|^<(?!ipython|stdin|string)"
)
_INSTALLED = re.compile(r".*-packages/[^/]+")
# The usual names of the function that a decorator puts around another.
_WRAPPER = re.compile(r"_*(wrap(per|ped)?|decorate[d]?|decorator|inner)(_(fn|func|context))?")
_QUOTED = re.compile(r"'([^']*)'")


@dataclass(frozen=True)
class Source:
    """Each is None where it is not known."""

    file: str | None = None
    line: int | None = None
    module: str | None = None
    """As in `named_modules()`, so the model itself is ""."""


class Traces(NamedTuple):
    """What `source_in` needs of a node. It is quick to take, and holds no weight."""

    name: str
    doc_string: str
    stack: str | None
    scopes: str | None


def traces(node: NodeProto) -> Traces:
    if weight := folded_weight(node):  # Only its weight's name is still its own.
        owner, _, kind = weight.rpartition(".")
        return Traces(node.name, "", None, repr([owner, ""] if kind == "weight" else []))
    metadata = {each.key: each.value for each in node.metadata_props}
    return Traces(node.name, node.doc_string, metadata.get(_TRACE), metadata.get(_SCOPES))


def folded_weight(node: NodeProto) -> str | None:
    """The dynamo exporter folds a BatchNorm into this weight, and keeps the BatchNorm's traces."""
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm") or len(node.input) < 2:
        return None
    is_folded = any(x.key == _FX_NODE and _BATCH_NORM.search(x.value) for x in node.metadata_props)
    return node.input[1] if is_folded else None


def set_traces(node: NodeProto, stack: str, modules: list[str]) -> None:
    """`modules` are the paths of those that enclose it, the outermost first."""
    del node.metadata_props[:]
    node.metadata_props.add(key=_TRACE, value=stack)
    node.metadata_props.add(key=_SCOPES, value=repr([*modules, node.name]))


def source_of(node: NodeProto) -> Source | None:
    return source_in(traces(node))


def source_in(found: Traces) -> Source | None:
    file, line = _own_line(found.stack or "", found.doc_string)
    module = _module(found)
    return None if file is None and module is None else Source(file, line, module)


def is_within(module: str | None, parent: str) -> bool:
    return module is not None and (not parent or f"{module}.".startswith(f"{parent}."))


def module_of(node: NodeProto) -> str | None:
    return _module(traces(node))


@functools.lru_cache(maxsize=1024)
def _own_line(stack: str, doc_string: str) -> tuple[str | None, int | None]:
    """Give the innermost line in the package that defines the node's module.

    A helper of another package is given by its call. A model that is itself installed keeps its
    own line, since the script that wraps it for the export has one line for all its nodes.
    """
    # The dynamo exporter lists the innermost frame last, and the TorchScript exporter first.
    found = [*reversed(_PYTHON_FRAME.findall(stack)), *_TORCHSCRIPT_FRAME.findall(doc_string)]
    frames = [x for x in found if not _NOT_THE_USERS.search(x[0].replace("\\", "/"))]
    frames = [x for x in frames if not _WRAPPER.fullmatch(x[2])] or frames
    if module := next((file for file, _, function in frames if function == "forward"), None):
        frames = [x for x in frames if _package(x[0]) == _package(module)]
    return next(((file, int(line)) for file, line, _ in frames), (None, None))


def _package(file: str) -> str | None:
    """Give the folder of the installed package that holds a file. None if it is not installed."""
    found = _INSTALLED.match(file.replace("\\", "/"))
    return found[0] if found else None


def _module(found: Traces) -> str | None:
    if found.scopes is not None:  # The path of each enclosing module, and then the node's own name.
        scopes = _QUOTED.findall(found.scopes)
        return str(scopes[-2]) if len(scopes) > 1 else None
    if not found.name.startswith("/"):
        return None
    # In "/layer1/layer1.0/conv1/Conv", an item of a list repeats the list's name.
    parts = found.name.split("/")[1:-1]
    followers = [*parts[1:], ""]
    return ".".join(x for x, y in zip(parts, followers, strict=False) if not y.startswith(f"{x}."))
