"""What the tests of the gate share."""

import json
import shutil
from pathlib import Path

import onnx

from tests.models import CASES
from trt_bisect import api
from trt_bisect.cli import main
from trt_bisect.graph import walk

BISECT = api.bisect


def put(path, model):
    """Save a model, or copy the case of that name."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(model, str):
        shutil.copy(CASES / model / "model.onnx", path)
    else:
        onnx.save(model, path)


def gate(capfd, line):
    """Run the command, and give its exit status and each model's entry by its path."""
    status = main([*line.split(), "--json"])
    return status, {each["model"]: each for each in json.loads(capfd.readouterr().out)["models"]}


def statuses(capfd, line):
    status, models = gate(capfd, line)
    return status, [each["status"] for each in models.values()]


def refusal(capfd, line):
    assert main(line.split()) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    return err


def plant(monkeypatch, target):
    """Give the command another target than TensorRT."""
    monkeypatch.setattr(api, "bisect", lambda *a, **k: BISECT(*a, **k | {"target": target}))


def renamed(model, node_name, tensor_name):
    """Give a copy as another export would name it, by functions of a running number."""
    model, names = onnx.ModelProto.FromString(model.SerializeToString()), {"": ""}

    def new(name):
        return names.setdefault(name, tensor_name(len(names)))

    for graph in walk.every_graph(model):
        for each in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            each.name = new(each.name)
    for number, node in enumerate(walk.every_node(model)):
        node.name = node_name(number)
        node.input[:], node.output[:] = list(map(new, node.input)), list(map(new, node.output))
    return model


NAMINGS = {
    "paths": ("/block.{}/Op".format, "/block.{}/Op_output_0".format),
    "none": (lambda _: "", str),
    "words": (lambda n: f"node_{n}" if n > 2 else ("input", "mode", "K")[n], "val_{}".format),
}
