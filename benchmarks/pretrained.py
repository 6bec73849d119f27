"""Check the judge on real weights: no alarm at TF32 rounding, and a 1% error in one node is found.

Runs on the CPU, with the test targets of tests/targets.py. These are not TensorRT's results.
Needs huggingface_hub, timm and transformers, and downloads two models.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import trt_bisect as tb
from tests import targets
from tests.models import ONLY_LOCATE


def minilm(_):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    sentences = ["The engine gives wrong results at some widths.", "It is only rounding."]
    inputs = tokenizer(sentences, padding=True, return_tensors="np")
    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), dict(inputs)


def resnet18(folder):
    import timm
    import torch

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    path = folder / "resnet18.onnx"
    torch.onnx.export(model, torch.from_numpy(image), path, input_names=["image"], dynamo=False)
    return onnx.load(path), {"image": image}


def main():
    print("| Model | Planted 1% error | Verdict | Culprits | Builds | Seconds |")
    print("|---|---|---|---|---|---|")
    failures = 0
    for load, ops in ((minilm, ("MatMul", "Softmax")), (resnet18, ("Conv", "Add"))):
        with tempfile.TemporaryDirectory() as folder:
            model, inputs = load(Path(folder))
        groups = ([node.name for node in model.graph.node if node.op_type == op] for op in ops)
        for node in (None, *(names[len(names) // 2] for names in groups)):
            target = targets.Planted(node, scale=1.01, shift=0, base=targets.tf32)
            started = time.perf_counter()
            report = tb.bisect(model, inputs, target=target, **ONLY_LOCATE)
            seconds = f"{time.perf_counter() - started:.0f}"
            found = [each.culprit and each.culprit.name for each in report.findings]
            failures += (report.verdict, found) != (("wrong", [node]) if node else ("match", []))
            row = (load.__name__, node or "none", report.verdict, found, report.builds, seconds)
            print("|", " | ".join(map(str, row)), "|", flush=True)
    return failures


if __name__ == "__main__":
    raise SystemExit(main())
