"""Seeded random ONNX graphs that are valid and well defined, for benchmarks and property tests."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

OPSET = helper.make_opsetid("", 17)
UNARY = ("Abs", "Elu", "Erf", "HardSigmoid", "LeakyRelu", "Neg", "Relu", "Sigmoid", "Sin", "Tanh")
BINARY = ("Add", "Max", "Min", "Mul", "Sub")
REDUCING = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin")
BATCH = 3
LARGEST = 4096


def random_graph(seed, *, steps=12, dynamic=False, structures=False):
    """A model, its inputs and its profile.

    With `dynamic` the first dimension is. With `structures` it may hold If and Loop nodes that
    capture tensors, local functions and Q/DQ pairs.
    """
    return _Builder(np.random.default_rng(seed), dynamic).build(steps, structures)


class _Builder:
    """Every tensor in `shapes` is FP32, of rank 4, with the batch first."""

    def __init__(self, rng, dynamic):
        self.rng, self.dynamic = rng, dynamic
        self.nodes, self.weights, self.functions = [], [], []
        self.shapes = {"x": (BATCH, *(int(rng.choice([2, 4, 6, 8])) for _ in range(3)))}

    def build(self, steps, structures):
        moves = [self.unary, self.binary, self.binary, self.matmul, self.conv, self.softmax]
        moves += [self.reduce, self.transpose, self.concat, self.split, self.slice, self.clip]
        moves += [self.pool, self.resize, self.reshape, self.normalise, self.select, self.gather]
        if structures:
            moves += [self.branch, self.loop, self.call, self.quantise] * 2
        for _ in range(steps):
            self.pick(moves)(self.pick(list(self.shapes)[-4:]))
        read = {name for node in self.nodes for name in _reads(node)}
        graph = helper.make_graph(
            self.nodes,
            "random",
            [self.declare("x")],
            [self.declare(name) for name in self.shapes if name not in read],
            self.weights,
        )
        opsets = [OPSET, *([helper.make_opsetid("local", 1)] if self.functions else [])]
        model = helper.make_model(
            graph, ir_version=8, opset_imports=opsets, functions=self.functions
        )
        shape = self.shapes["x"]
        profile = {"x": tuple((n, *shape[1:]) for n in (1, 2, 5))} if self.dynamic else None
        return model, {"x": self.rng.standard_normal(shape).astype(np.float32)}, profile

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def declare(self, name, source=None):
        batch, *rest = self.shapes[source or name]
        dims = ["batch" if self.dynamic else batch, *rest]
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)

    def constant(self, value, dtype=np.int64):
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weight(self, *shape, scale=1.0):
        return self.constant(self.rng.standard_normal(shape) * scale, np.float32)

    def add(self, op, inputs, *shapes, **attributes):
        """Append a node. With no shape, later moves do not use its output."""
        name = f"{op.lower()}{len(self.nodes)}"
        outputs = [f"{name}_out{slot or ''}" for slot in range(len(shapes) or 1)]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        self.shapes |= dict(zip(outputs, shapes, strict=False))
        return outputs[0]

    def axis(self):
        return int(self.rng.integers(1, 4))

    def resized(self, x, axis, size):
        return (*self.shapes[x][:axis], size, *self.shapes[x][axis + 1 :])

    def peer(self, x):
        """Another tensor of the same shape, or else a weight that broadcasts to it."""
        peers = [
            name for name, shape in self.shapes.items() if shape == self.shapes[x] and name != x
        ]
        return self.pick(peers) if peers else self.weight(*self.shapes[x][1:])

    def unary(self, x):
        self.add(self.pick(UNARY), [x], self.shapes[x])

    def binary(self, x):
        self.add(self.pick(BINARY), [x, self.peer(x)], self.shapes[x])

    def matmul(self, x):
        depth, width = self.shapes[x][3], self.pick((2, 4, 8, 16))
        self.add(
            "MatMul", [x, self.weight(depth, width, scale=depth**-0.5)], self.resized(x, 3, width)
        )

    def conv(self, x):
        depth, width, side = self.shapes[x][1], self.pick((2, 4, 8)), self.pick((1, 3))
        kernel = self.weight(width, depth, side, side, scale=depth**-0.5 / side)
        self.add(
            "Conv",
            [x, kernel, self.weight(width)],
            self.resized(x, 1, width),
            kernel_shape=[side] * 2,
            pads=[side // 2] * 4,
        )

    def softmax(self, x):
        self.add("Softmax", [x], self.shapes[x], axis=self.axis())

    def reduce(self, x):
        axis = self.axis()
        self.add(self.pick(REDUCING), [x], self.resized(x, axis, 1), axes=[axis])

    def transpose(self, x):
        order = [0, *map(int, self.rng.permutation(3) + 1)]
        self.add("Transpose", [x], tuple(self.shapes[x][axis] for axis in order), perm=order)

    def concat(self, x):
        axis, other = self.axis(), self.peer(x)
        if np.prod(self.shapes[x]) <= LARGEST:
            shape = self.resized(x, axis, 2 * self.shapes[x][axis])
            self.add("Concat", [x, other if other in self.shapes else x], shape, axis=axis)

    def split(self, x):
        axis = self.axis()
        if (size := self.shapes[x][axis]) > 1:
            parts = [size // 2, size - size // 2]
            shapes = (self.resized(x, axis, part) for part in parts)
            self.add("Split", [x, self.constant(parts)], *shapes, axis=axis)

    def slice(self, x):
        axis, step = self.axis(), self.pick((2, -1, -2))
        size = self.shapes[x][axis]
        settings = (0, size, axis, step) if step > 0 else (size - 1, -size - 1, axis, step)
        shape = self.resized(x, axis, -(-size // abs(step)))
        self.add("Slice", [x, *(self.constant([each]) for each in settings)], shape)

    def gather(self, x):
        axis = self.axis()
        indices = self.constant(self.rng.integers(self.shapes[x][axis], size=3))
        self.add("Gather", [x, indices], self.resized(x, axis, 3), axis=axis)

    def clip(self, x):
        self.add("Clip", [x, "", self.constant(1.5, np.float32)], self.shapes[x])

    def pool(self, x):
        op = self.pick(("AveragePool", "MaxPool"))
        self.add(op, [x], self.shapes[x], kernel_shape=[3, 3], pads=[1] * 4)

    def resize(self, x):
        batch, depth, height, width = self.shapes[x]
        if np.prod(self.shapes[x]) <= LARGEST:
            inputs = [x, "", self.constant([1, 1, 2, 2], np.float32)]
            mode = self.pick(("linear", "nearest"))
            self.add("Resize", inputs, (batch, depth, 2 * height, 2 * width), mode=mode)

    def reshape(self, x):
        order = [0, *map(int, self.rng.permutation(3) + 1)]
        sizes = self.add("Gather", [self.add("Shape", [x]), self.constant(order)])
        self.add("Reshape", [x, sizes], tuple(self.shapes[x][axis] for axis in order))

    def normalise(self, x):
        width = self.shapes[x][3]
        self.add("LayerNormalization", [x, self.weight(width), self.weight(width)], self.shapes[x])

    def select(self, x):
        condition = self.add("Greater", [x, self.constant(0.3, np.float32)])
        self.add("Where", [condition, x, self.peer(x)], self.shapes[x])

    def body(self, op, inputs, like, label):
        name = f"{label}{len(self.nodes)}"
        return helper.make_node(op, inputs, [name], name), self.declare(name, like)

    def branch(self, x):
        mean = self.add("ReduceMean", [x], keepdims=0)
        condition = self.add("Greater", [mean, self.constant(0.01, np.float32)])
        branches = {}
        for label, op in (("then_branch", "Add"), ("else_branch", "Sub")):
            node, output = self.body(op, [x, self.peer(x)], x, label)
            branches[label] = helper.make_graph([node], label, [], [output])
        self.add("If", [condition], self.shapes[x], **branches)

    def loop(self, x):
        turn, go, state = (f"{word}{len(self.nodes)}" for word in ("turn", "go", "state"))
        step, output = self.body("Add", [state, self.peer(x)], x, "step")
        scalars = (
            (turn, TensorProto.INT64),
            (go, TensorProto.BOOL),
            (go + "_on", TensorProto.BOOL),
        )
        turn, go, go_on = (helper.make_tensor_value_info(*each, []) for each in scalars)
        nodes = [step, helper.make_node("Identity", [go.name], [go_on.name])]
        body = helper.make_graph(nodes, "body", [turn, go, self.declare(state, x)], [go_on, output])
        self.add("Loop", [self.constant(2), "", x], self.shapes[x], body=body)

    def call(self, x):
        if not self.functions:
            nodes = [
                helper.make_node("Sigmoid", ["a"], ["s"]),
                helper.make_node("Mul", ["a", "s"], ["b"]),
            ]
            self.functions.append(
                helper.make_function("local", "Gate", ["a"], ["b"], nodes, [OPSET])
            )
        self.add("Gate", [x], self.shapes[x], domain="local")

    def quantise(self, x):
        settings = [self.constant(0.05, np.float32), self.constant(0, np.int8)]
        quantised = self.add("QuantizeLinear", [x, *settings])
        self.add("DequantizeLinear", [quantised, *settings], self.shapes[x])


def _reads(node):
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [*node.input, *(name for each in inner for name in each.input)]
