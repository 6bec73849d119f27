"""Export models that TensorRT-RTX cannot build, with seeded random weights, as cases for cases.py.

Needs PyTorch, torchvision, transformers and ONNX Runtime.
"""

import argparse
import shutil
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.export_models import EAGER, calling, hidden_state, padded_text, save_cases, warm_up

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 2000}
AT_192 = {"min_size": 192, "max_size": 192}
FEW_BOXES = {"box_score_thresh": 0.0, "box_detections_per_img": 8, "rpn_post_nms_top_n_test": 50}


def detector(name, size=192, **settings):
    import torch
    import torchvision

    inner = torchvision.models.get_model(name, weights_backbone=None, num_classes=4, **settings)
    warm_up(inner.backbone, torch.randn(2, 3, size, size))
    model = calling(inner, lambda image: tuple(inner([image])[0].values()))
    return model, {"image": torch.rand(3, size, size)}, None


def text(name, config, **settings):
    import transformers

    config = getattr(transformers, f"{config}Config")(**settings, **EAGER)
    config._experts_implementation = "eager"
    inner = getattr(transformers, name)(config)
    return hidden_state(inner, "input_ids", "attention_mask"), *padded_text()


def vits():
    import torch
    import transformers

    sizes = {"ffn_dim": 128, "flow_size": 64, "upsample_initial_channel": 64}
    config = transformers.VitsConfig(hidden_size=64, num_hidden_layers=2, **sizes, **EAGER)
    inner = transformers.VitsModel(config)
    model = calling(inner, lambda ids: inner(ids).waveform)
    return model, {"ids": torch.randint(1, 30, (1, 12))}, {"ids": [[1, 4], [1, 12], [1, 32]]}


def mobilenet():
    import torch
    import torchvision

    warm_up(model := torchvision.models.mobilenet_v2(), torch.randn(4, 3, 96, 96))
    profile = {"image": [[batch, 3, 96, 96] for batch in (1, 2, 4)]}
    return model.eval(), {"image": torch.randn(2, 3, 96, 96)}, profile


def optimise(source, file):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(file)
    onnxruntime.InferenceSession(source, options)


def quantise(form, source, file):
    from onnxruntime import quantization

    class OneSample(quantization.CalibrationDataReader):
        get_next = staticmethod(
            partial(next, iter([dict(np.load(file.with_name("inputs.npz")))]), None)
        )

    kinds = quantization.QuantFormat[form], quantization.QuantType.QUInt8
    quantization.quantize_static(
        source, file, OneSample(), quant_format=kinds[0], activation_type=kinds[1]
    )


# Each gives a model, its inputs and its profile.
MODELS = {
    "faster_rcnn": partial(
        detector, "fasterrcnn_mobilenet_v3_large_320_fpn", 320, box_score_thresh=0.0
    ),
    "mask_rcnn": partial(detector, "maskrcnn_resnet50_fpn", **AT_192, **FEW_BOXES),
    "keypoint_rcnn": partial(detector, "keypointrcnn_resnet50_fpn", **AT_192, **FEW_BOXES),
    "retinanet": partial(detector, "retinanet_resnet50_fpn", **AT_192, score_thresh=0.0101),
    "fcos": partial(detector, "fcos_resnet50_fpn", **AT_192, score_thresh=0.05),
    "ssdlite": partial(detector, "ssdlite320_mobilenet_v3_large"),
    "longformer": partial(text, "LongformerModel", "Longformer", **SMALL, attention_window=8),
    "mixtral": partial(
        text,
        "MixtralModel",
        "Mixtral",
        **SMALL,
        intermediate_size=128,
        num_key_value_heads=2,
        num_local_experts=4,
        use_cache=False,
    ),
    "vits": vits,
    "roberta_optimised": partial(text, "RobertaModel", "Roberta", **SMALL, intermediate_size=256),
    **dict.fromkeys(("mobilenet_optimised", "mobilenet_qoperator", "mobilenet_qdq"), mobilenet),
}
# What ONNX Runtime then does to the file, by the last word of the name.
TOOLS = {
    "optimised": optimise,
    "qoperator": partial(quantise, "QOperator"),
    "qdq": partial(quantise, "QDQ"),
}


def save_frames(case, frames):
    """Write the inputs on which remedies.py serves a case's remedy."""
    (case / "frames").mkdir(parents=True, exist_ok=True)
    for number, inputs in enumerate(frames):
        np.savez(case / "frames" / f"{number:02}.npz", **inputs)


def export(folder, name):
    import torch

    torch.manual_seed(0)
    model, inputs, profile = MODELS[name]()
    save_cases(folder, name, model, inputs, profile=profile, precisions=["fp32"])
    if "image" in inputs:  # With random weights, a brighter image has fewer detections.
        frames = [{"image": gain * inputs["image"].numpy()} for gain in (1, 2, 3, 5)]
        save_frames(folder / f"{name}_fp32", frames)
    if tool := TOOLS.get(name.rpartition("_")[2]):
        file = folder / f"{name}_fp32" / "model.onnx"
        source = shutil.move(file, file.with_name("source.onnx"))
        tool(source, file)
        source.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    args = parser.parse_args()
    for name in args.names:
        export(args.folder, name)


if __name__ == "__main__":
    main()
