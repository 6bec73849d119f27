"""Export well-known architectures, with seeded random weights, as cases for cases.py.

Needs PyTorch, torchvision and transformers. Each model is written in FP32 and as FP16.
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


def vision_model(name):
    import torch
    import torchvision

    model = torchvision.models.get_model(name)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
        # Some layers start at or near zero, which would hide all that comes before them.
        if isinstance(module, torch.nn.Linear) and not module.weight.any():
            module.reset_parameters()
        if hasattr(module, "layer_scale"):
            torch.nn.init.constant_(module.layer_scale, 0.1)
    # Without running statistics, activations vanish or explode as they never do when trained.
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 224, 224))
    return model.eval(), {"image": torch.randn(1, 3, 224, 224)}


def text_model(name, tokens):
    import torch
    import transformers

    config = getattr(transformers, f"{TEXT[name]}Config")(use_cache=False)
    model = hidden_state(
        transformers.AutoModel.from_config(config, **EAGER), "input_ids", "attention_mask"
    )
    mask = (torch.arange(tokens) < tokens - 5).long()[None]
    return model, {"ids": torch.randint(config.vocab_size, (1, tokens)), "mask": mask}


def hidden_state(inner, *keywords):
    """A transformers model that takes its inputs by position, and gives one tensor."""
    import torch

    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = inner

        def forward(self, *tensors):
            return self.inner(**dict(zip(keywords, tensors, strict=True))).last_hidden_state

    return Hidden().eval()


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


DYNAMIC = {each.__name__: each for each in (segformer_b0, llama)}


def export(folder, tokens, name):
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(2)
    if name in DYNAMIC:
        model, inputs, profile = DYNAMIC[name]()
        save_cases(folder, name, model, inputs, profile=profile)
    else:
        save_cases(
            folder, name, *(text_model(name, tokens) if name in TEXT else vision_model(name))
        )


def save_cases(folder, name, model, inputs, outputs=("output",), profile=None):
    """One in FP32, and one in FP16."""
    import torch

    warnings.simplefilter("ignore")
    torch.backends.mha.set_fastpath_enabled(False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    axes = {
        key: {axis: f"axis_{axis}" for axis, size in enumerate(low) if size != high[axis]}
        for key, (low, _, high) in (profile or {}).items()
    }
    for suffix, dtype in (("fp32", torch.float32), ("fp16", torch.float16)):
        case = folder / f"{name}_{suffix}"
        case.mkdir(parents=True)
        (case / "case.json").write_text(json.dumps({"profile": profile}))
        typed = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
        np.savez(case / "inputs.npz", **{key: x.numpy() for key, x in typed.items()})
        torch.onnx.export(
            model.to(device, dtype),
            tuple(x.to(device) for x in typed.values()),
            case / "model.onnx",
            input_names=list(typed),
            output_names=list(outputs),
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "names", nargs="*", default=[*TEXT, *VISION], help=f"also: {', '.join(DYNAMIC)}"
    )
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32)
    args = parser.parse_args()
    with ProcessPoolExecutor(args.jobs) as pool:
        list(pool.map(partial(export, args.folder, args.tokens), args.names))


if __name__ == "__main__":
    main()
