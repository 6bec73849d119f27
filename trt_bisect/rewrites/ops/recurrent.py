"""LSTM, GRU and RNN in their plainer forms. Every one of these also puts time first."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import flipped, joined
from trt_bisect.rewrites.site import Site, Tensor, require

_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_STATES = ("initial_h", "initial_c")
_MOST_STEPS = 32

# A node's operands and attributes, by their names in the schema.
_Layer: TypeAlias = dict[str, Any]
_Form: TypeAlias = Callable[[Site, _Layer], list[Tensor]]


@rewrite(*_GATES, words="give {} layout=0, between Transposes")
def time_first(site: Site) -> Sequence[Tensor]:
    require(site.setting("layout"))
    return _computed(site, _node)


@rewrite(*_GATES, words="give {} its zero bias and initial states as operands")
def explicit_states(site: Site) -> Sequence[Tensor]:
    def form(site: Site, layer: _Layer) -> list[Tensor]:
        require(layer.keys() != (full := _with_zeros(site, layer)).keys())
        return _node(site, full)

    return _computed(site, form)


@rewrite(*_GATES, words="run each direction of {} as a forward node, the reverse on flipped time")
def forward_only(site: Site) -> Sequence[Tensor]:
    require(site.setting("direction") != "forward")
    return _computed(site, partial(_by_direction, _forward))


@rewrite(*_GATES, words="unroll {} into MatMuls")
def unrolled(site: Site) -> Sequence[Tensor]:
    # Runtimes differ on what these two mean.
    require(site.setting("clip") is None and not site.setting("input_forget"))
    return _computed(site, partial(_by_direction, _steps))


def _computed(site: Site, form: _Form) -> list[Tensor]:
    operands = zip(site.schema.inputs, site.inputs, strict=False)
    layer = site.attributes | {formal.name: x for formal, x in operands if x is not None}
    layer["hidden_size"] = site.size(layer["R"], 2)
    if not layer.pop("layout", 0):
        return form(site, layer)
    swapped = partial(site.Transpose, perm=[1, 0, 2])
    layer |= {name: swapped(layer[name]) for name in ("X", *_STATES) if name in layer}
    y, *states = form(site, layer)
    return [site.Transpose(y, perm=[2, 0, 1, 3]), *map(swapped, states)]


def _node(site: Site, layer: _Layer) -> list[Tensor]:
    return site.add_many(site.op, len(site.node.output), **layer)


def _with_zeros(site: Site, layer: _Layer) -> _Layer:
    x, hidden, directions = layer["X"], layer["hidden_size"], site.size(layer["R"], 0)
    zeros = {
        "B": site.constant(np.zeros((directions, 2 * _GATES[site.op] * hidden)), site.dtype(x))
    }
    shape = joined(site, directions, site.length(x, 1), hidden)
    for name in _STATES[: 1 + (site.op == "LSTM")]:
        zeros[name] = site.Expand(site.constant(0, site.dtype(x)), shape)
    return zeros | layer


def _by_direction(form: _Form, site: Site, layer: _Layer) -> list[Tensor]:
    if layer.get("direction") != "bidirectional":
        return form(site, layer)
    require(not layer.keys() & {"activation_alpha", "activation_beta"})
    halves, count = [], len(_ACTIVATIONS[site.op])
    for side, direction in enumerate(("forward", "reverse")):
        half = layer | {"direction": direction}
        for name in (each for each in ("W", "R", "B", "P", *_STATES) if each in layer):
            if site.is_constant(x := layer[name]):
                half[name] = site.constant(site.value(x)[[side]])
            else:
                half[name] = site.Gather(x, [side])
        if "activations" in layer:
            half["activations"] = layer["activations"][side * count :][:count]
        halves.append(form(site, half))
    pairs = enumerate(zip(*halves, strict=True))
    return [site.Concat(*pair, axis=0 if slot else 1) for slot, pair in pairs]


def _forward(site: Site, layer: _Layer) -> list[Tensor]:
    def backwards(x: Tensor) -> Tensor:
        if "sequence_lens" not in layer:
            return flipped(site, x, 0)
        counts = site.cast(layer["sequence_lens"], np.int64)
        return site.ReverseSequence(x, counts, time_axis=0, batch_axis=1)

    if layer["direction"] == "forward":
        return _node(site, layer)
    y, *states = _node(site, layer | {"X": backwards(layer["X"]), "direction": "forward"})
    return [site.Unsqueeze(backwards(site.Squeeze(y, axes=[1])), axes=[1]), *states]


def _steps(site: Site, layer: _Layer) -> list[Tensor]:
    layer, count, gates = _with_zeros(site, layer), site.size(layer["X"], 0), _GATES[site.op]
    layer.setdefault("activations", _ACTIVATIONS[site.op])
    require(0 < count <= _MOST_STEPS)
    require({*layer["activations"]} <= {"Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"})
    w, r = (site.Transpose(layer[name], perm=[0, 2, 1]) for name in "WR")
    r, (w_bias, r_bias) = _parts(site, r, gates), _parts(site, layer["B"], 2)
    fed = _parts(site, site.Add(site.MatMul(layer["X"], w), w_bias), gates)
    weights = list(zip(r, _parts(site, r_bias, gates), strict=True))
    states, ys = [layer[name] for name in _STATES if name in layer], {}
    for step in range(count)[:: -1 if layer.get("direction") == "reverse" else 1]:
        new = _cell(site, layer, [site.Gather(x, [step]) for x in fed], weights, *states)
        ys[step] = new[0]
        if "sequence_lens" in layer:
            is_live = site.Unsqueeze(site.Greater(layer["sequence_lens"], step), axes=[1])
            new = [site.Where(is_live, *pair) for pair in zip(new, states, strict=True)]
            ys[step] = site.Where(is_live, ys[step], 0)
        states = new
    if "sequence_lens" in layer:  # For an empty sequence ONNX Runtime gives zeros.
        has_run = site.Unsqueeze(site.Greater(layer["sequence_lens"], 0), axes=[1])
        states = [site.Where(has_run, each, 0) for each in states]
    y = site.Concat(*(ys[step] for step in range(count)), axis=0)
    return [site.Unsqueeze(y, axes=[1]), *states]


def _cell(
    site: Site,
    layer: _Layer,
    fed: Sequence[Tensor],
    weights: Sequence[tuple[Tensor, Tensor]],
    h: Tensor,
    c: Tensor | None = None,
) -> list[Tensor]:
    """The next states. `fed` is what the input adds to each gate."""

    def recurrence(gate: int, state: Tensor = h) -> Tensor:
        return site.Add(site.MatMul(state, weights[gate][0]), weights[gate][1])

    def gated(gate: int, cell: Tensor | None = None) -> Tensor:
        total = site.Add(fed[gate], recurrence(gate))
        if "P" in layer:
            total = site.Add(total, site.Mul(_parts(site, layer["P"], 3)[gate], cell))
        return site.add(layer["activations"][0], total)

    if site.op == "RNN":
        return [gated(0)]
    squash = partial(site.add, layer["activations"][1])
    if site.op == "GRU":
        update, reset, is_linear = gated(0), gated(1), layer.get("linear_before_reset")
        past = site.Mul(reset, recurrence(2)) if is_linear else recurrence(2, site.Mul(reset, h))
        new = site.Mul(site.Sub(1, update), squash(site.Add(fed[2], past)))
        return [site.Add(new, site.Mul(update, h))]
    new = site.Mul(gated(0, c), squash(site.Add(fed[3], recurrence(3))))
    c = site.Add(site.Mul(gated(2, c), c), new)
    return [site.Mul(gated(1, c), site.add(layer["activations"][2], c)), c]


def _parts(site: Site, x: Tensor, count: int) -> list[Tensor]:
    """Equal ones, along the last axis."""
    return site.add_many("Split", count, x, axis=-1, split=[site.size(x, -1) // count] * count)
