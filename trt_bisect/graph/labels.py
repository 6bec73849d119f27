"""The text in a model that its author chose: names and metadata."""

from collections.abc import Callable, Iterator, Mapping

from google.protobuf.message import Message
from onnx import ModelProto

from trt_bisect.graph import edit, walk

_METADATA = frozenset(
    """denotation device_configurations doc_string metadata_props quantization_annotation
    training_info""".split()  # noqa: SIM905
)
_MODEL_METADATA = ("configuration", "domain", "model_version", "producer_name", "producer_version")
# What each field names, by the kind of message.
_NAMED = {
    "Dimension": {"dim_param": "dim"},
    "FunctionProto": {"input": "tensor", "output": "tensor"},
    "GraphProto": {"name": "graph"},
    "NodeProto": {"name": "node", "input": "tensor", "output": "tensor"},
    "TensorProto": {"name": "tensor"},
    "ValueInfoProto": {"name": "tensor"},
}
_FUNCTION_FIELDS = {
    "FunctionProto": ("name", "domain", "overload"),
    "NodeProto": ("op_type", "domain", "overload"),
    "OperatorSetIdProto": ("domain",),
}


def without_metadata(model: ModelProto) -> ModelProto:
    """Exporters put stack traces there, with the paths of the user's source files."""
    result = edit.copy(model)
    for name in _MODEL_METADATA:
        result.ClearField(name)
    for message in messages(result):
        for name in _METADATA.intersection(message.DESCRIPTOR.fields_by_name):
            message.ClearField(name)
    return result


def without_unused_opsets(model: ModelProto) -> ModelProto:
    """The domain of a private plugin is a name too."""
    result = edit.copy(model)
    used = {*walk.STANDARD_DOMAINS, *(node.domain for node in walk.every_node(result))}
    for owner in (result, *result.functions):
        imports = [each for each in owner.opset_import if each.domain in used]
        del owner.opset_import[:]
        owner.opset_import.extend(imports)
    return result


def neutral_names(model: ModelProto) -> dict[str, str]:
    """A new name, such as "node_3", for every name that the author chose."""
    kinds: dict[str, str] = {}
    _visit(edit.copy(model), lambda name, kind: (kinds.setdefault(name, kind), name)[1])
    names = {}
    for number, (name, kind) in enumerate(kinds.items()):
        new = f"{kind}_{number}"
        while new in kinds:
            new += "_"
        names[name] = new
    return names


def renamed(model: ModelProto, names: Mapping[str, str]) -> ModelProto:
    result = edit.copy(model)
    _visit(result, lambda name, _: names.get(name, name))
    return result


def _visit(model: ModelProto, change: Callable[[str, str], str]) -> None:
    """Replace each name with `change(name, kind)`."""
    local = {(each.domain, each.name) for each in model.functions}
    domains = {domain for domain, _ in local}
    for message in messages(model):
        kind = message.DESCRIPTOR.name
        fields = dict(_NAMED.get(kind, {}))
        if kind in _FUNCTION_FIELDS and message.domain in domains:
            is_plugin = kind == "NodeProto" and (message.domain, message.op_type) not in local
            fields |= dict.fromkeys(["domain"] if is_plugin else _FUNCTION_FIELDS[kind], "local")
        for field, role in fields.items():
            value = getattr(message, field)
            if not isinstance(value, str):
                value[:] = [name and change(name, role) for name in value]
            elif value:
                setattr(message, field, change(value, role))


def messages(root: Message) -> Iterator[Message]:
    """Every message within, in order. Reading only message fields leaves weights uncopied."""
    stack = [root]
    while stack:
        message = stack.pop()
        yield message
        for field in reversed(message.DESCRIPTOR.fields):
            if field.message_type is None:
                continue
            value = getattr(message, field.name)
            if not isinstance(value, Message):
                stack.extend(reversed(value))
            elif message.HasField(field.name):
                stack.append(value)
