"""Export well-known architectures, with seeded random weights, as cases for cases.py.

Needs PyTorch, torchvision, transformers and, for coat, timm. Each model is written in FP32 and
as FP16.
"""

import argparse
import json
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

VISION = (
    "resnet18",
    "resnet50",
    "mobilenet_v3_large",
    "efficientnet_b0",
    "squeezenet1_1",
    "convnext_tiny",
    "vit_b_16",
    "swin_t",
)
TEXT = {"bert_base": "Bert", "gpt2": "GPT2", "distilbert": "DistilBert"}
EAGER = {"attn_implementation": "eager"}
PRECISIONS = ("fp32", "fp16")


def vision_model(name):
    import torch
    import torchvision

    model = torchvision.models.get_model(name)
    for module in model.modules():
        # Some layers start at or near zero, which would hide all that comes before them.
        if isinstance(module, torch.nn.Linear) and not module.weight.any():
            module.reset_parameters()
        if hasattr(module, "layer_scale"):
            torch.nn.init.constant_(module.layer_scale, 0.1)
    warm_up(model, torch.randn(2, 3, 224, 224))
    return model.eval(), {"image": torch.randn(1, 3, 224, 224)}


def warm_up(model, images):
    """Give each BatchNorm real statistics, without which activations vanish or explode."""
    import torch

    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(images)


def text_model(name, tokens):
    import torch
    import transformers

    config = getattr(transformers, f"{TEXT[name]}Config")(use_cache=False)
    model = hidden_state(
        transformers.AutoModel.from_config(config, **EAGER), "input_ids", "attention_mask"
    )
    mask = (torch.arange(tokens) < tokens - 5).long()[None]
    return model, {"ids": torch.randint(config.vocab_size, (1, tokens)), "mask": mask}


def calling(inner, call):
    """Wrap a model in one whose forward pass is `call(*tensors)`."""
    import torch

    class Calling(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, *tensors):
            return call(*tensors)

    return Calling().eval()


def hidden_state(inner, *keywords):
    """Wrap a transformers model, so that it takes its inputs by position and gives one tensor."""
    return calling(inner, lambda *x: inner(**dict(zip(keywords, x, strict=True))).last_hidden_state)


def segformer_b0():
    import torch
    import transformers

    inner = transformers.AutoModel.from_config(transformers.SegformerConfig(), **EAGER)
    profile = {"image": [[batch, 3, 128, 160] for batch in (1, 2, 4)]}
    return hidden_state(inner, "pixel_values"), {"image": torch.randn(2, 3, 128, 160)}, profile


def llama():
    import torch
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 688, "vocab_size": 1000}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=4, use_cache=False, **sizes, **heads)
    inner = transformers.AutoModel.from_config(config, **EAGER)
    inputs = {"ids": torch.randint(config.vocab_size, (2, 24)), "mask": torch.ones(2, 24).long()}
    profile = {name: [[1, 2], [2, 24], [4, 64]] for name in inputs}
    return hidden_state(inner, "input_ids", "attention_mask"), inputs, profile


def large_llama(**sizes):
    """Make a Llama in FP16 from the start, since a large one may not fit in memory as FP32."""
    import torch
    import transformers

    config = transformers.LlamaConfig(use_cache=False, num_attention_heads=32, **sizes)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # The CPU takes minutes.
        inner = transformers.AutoModel.from_config(config, dtype=torch.float16, **EAGER)
    model = hidden_state(inner, "input_ids", "attention_mask")
    return model, *padded_text()


def padded_text():
    """Give two padded sentences of 24 tokens, and a profile for up to four of 256."""
    import torch

    mask = (torch.arange(24) < 20).long().repeat(2, 1)
    inputs = {"ids": torch.randint(3, 2000, (2, 24)), "mask": mask}
    return inputs, {name: [[1, 4], [2, 64], [4, 256]] for name in inputs}


def llama_1b():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    return large_llama(num_hidden_layers=16, num_key_value_heads=8, **sizes)


def llama_7b():
    return large_llama(num_hidden_layers=32, hidden_size=4096, intermediate_size=11008)


def sam():
    import torch
    import transformers

    config = transformers.SamVisionConfig(initializer_range=0.02, **EAGER)
    model = hidden_state(transformers.SamVisionModel(config), "pixel_values")
    return model, {"image": torch.randn(1, 3, 1024, 1024)}, None


def coat():
    import timm
    import torch

    inner = timm.create_model("coat_lite_tiny")
    warm_up(inner, torch.randn(4, 3, 224, 224))
    profile = {"image": [[batch, 3, 224, 224] for batch in (1, 2, 4)]}
    return calling(inner, inner.forward_features), {"image": torch.randn(2, 3, 224, 224)}, profile


def encodec():
    import torch
    import transformers

    inner = transformers.EncodecModel(transformers.EncodecConfig(**EAGER))
    model = calling(inner, lambda audio: inner.decoder(inner.encoder(audio)))
    return model, {"audio": torch.randn(1, 1, 9600) * 0.3}, None


def t5():
    import transformers

    config = transformers.T5Config(num_layers=4, vocab_size=2000, **EAGER)
    model = hidden_state(transformers.T5EncoderModel(config), "input_ids", "attention_mask")
    return model, *padded_text()


# Each gives a model, its inputs and its profile.
OTHERS = {
    each.__name__: each
    for each in (segformer_b0, llama, llama_1b, llama_7b, sam, coat, encodec, t5)
}
NAMES = (*TEXT, *VISION, *OTHERS)
OPSETS = {"t5": 16}  # That at which TensorRT 8.5 shows its fault.


def export(folder, tokens, name, precisions=PRECISIONS):
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(2)
    if name in OTHERS:
        model, inputs, profile = OTHERS[name]()
    else:
        (model, inputs), profile = (
            text_model(name, tokens) if name in TEXT else vision_model(name),
            None,
        )
    save_cases(folder, name, model, inputs, profile=profile, precisions=precisions)


def save_cases(
    folder, name, model, inputs, outputs=("output",), profile=None, precisions=PRECISIONS
):
    """Write a case for each precision, in a folder that ends in its name."""
    import torch

    warnings.simplefilter("ignore")
    torch.backends.mha.set_fastpath_enabled(False)
    axes = {
        key: {axis: f"axis_{axis}" for axis, size in enumerate(low) if size != high[axis]}
        for key, (low, _, high) in (profile or {}).items()
    }
    for precision in precisions:
        dtype = torch.float16 if precision == "fp16" else torch.float32
        device = "cuda" if precision == "fp16" and torch.cuda.is_available() else "cpu"
        case = folder / f"{name}_{precision}"
        case.mkdir(parents=True, exist_ok=True)
        (case / "case.json").write_text(json.dumps({"profile": profile}))
        typed = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
        np.savez(case / "inputs.npz", **{key: x.numpy() for key, x in typed.items()})
        torch.onnx.export(
            model.to(device, dtype),
            tuple(x.to(device) for x in typed.values()),
            str(case / "model.onnx"),  # Over 2 GB, it takes no Path.
            input_names=list(typed),
            output_names=list(outputs),
            dynamic_axes=axes,
            opset_version=OPSETS.get(name, 17),
            dynamo=False,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "names", nargs="*", default=[*TEXT, *VISION], help=f"also: {', '.join(OTHERS)}"
    )
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs) as pool:
        list(pool.map(partial(export, args.folder, args.tokens), args.names))


if __name__ == "__main__":
    main()
