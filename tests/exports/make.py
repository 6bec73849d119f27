"""Writes the models in this folder: `python make.py torch`, or `python make.py tensorflow`.

Each comes with an input, and with the output that the framework itself gave for it.
"""

import sys
from pathlib import Path

import numpy as np
import onnx

from trt_bisect.graph.labels import without_metadata

HERE = Path(__file__).parent


def save(name, model, x, y):
    # Metadata holds stack traces, with the paths of the machine that exported the model.
    onnx.save(without_metadata(model), HERE / f"{name}.onnx")
    np.savez(HERE / f"{name}.npz", x=x, y=y)


def from_torch():
    import io

    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.head = nn.Conv2d(3, 4, 3), nn.LayerNorm(4), nn.Linear(4, 3)

        def forward(self, x):
            tokens = self.norm(self.conv(x).tanh().flatten(2).transpose(1, 2))
            weights = (tokens @ tokens.transpose(1, 2)).softmax(-1)
            return self.head((weights @ tokens).mean(1)).view(x.shape[0], -1)

    torch.manual_seed(0)
    net, x = Net().eval(), torch.randn(2, 3, 6, 6)
    y = net(x).detach()
    new = torch.onnx.export(net, (x,), dynamo=True, dynamic_shapes=[{0: "batch"}])
    save("torch_dynamo", new.model_proto, x, y)
    dynamic = {"input_names": ["input.1"], "dynamic_axes": {"input.1": {0: "batch"}}}
    old = {"opset_version": 9, "keep_initializers_as_inputs": True}
    for name, options in (("torch_script", dynamic), ("torch_script_opset9", old)):
        torch.onnx.export(net, (x,), file := io.BytesIO(), dynamo=False, **options)
        save(name, onnx.load_from_string(file.getvalue()), x, y)


def from_tensorflow():
    import tensorflow as tf
    import tf2onnx

    random = np.random.default_rng(0)
    kernel, head, x = (
        random.standard_normal(shape, np.float32) / 3
        for shape in ([3, 3, 3, 4], [4, 3], [2, 6, 6, 3])
    )

    @tf.function
    def net(x):
        with tf.name_scope("block"):
            features = tf.nn.max_pool2d(tf.tanh(tf.nn.conv2d(x, kernel, 1, "SAME")), 2, 2, "VALID")
        tokens = tf.reshape(features, [tf.shape(x)[0], -1, 4])
        return tf.nn.softmax(tf.reduce_mean(tokens, 1) @ head)

    signature = [tf.TensorSpec([None, 6, 6, 3], name="images")]
    save("tf2onnx", tf2onnx.convert.from_function(net, signature)[0], x, net(x))


if __name__ == "__main__":
    {"torch": from_torch, "tensorflow": from_tensorflow}[sys.argv[1]]()
