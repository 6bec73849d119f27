"""Export the FP32 models of repairs.py, with real inputs.

Needs PyTorch, transformers, timm and scikit-image, whose photographs are the calibration data.
"""

import argparse
from pathlib import Path

import numpy as np
import skimage.data
import timm
import torch
import transformers
from PIL import Image

from benchmarks.export_pretrained import tokens, wrapped

T5 = "google-t5/t5-small"
PHOTOGRAPHS = ("chelsea", "astronaut", "coffee", "rocket")


def t5(blocks):
    """From the embeddings on: their table would be half of the file."""
    encoder = transformers.T5EncoderModel.from_pretrained(T5, attn_implementation="eager").encoder
    encoder.block, text = encoder.block[:blocks], tokens(T5)
    embedded = encoder.embed_tokens(text.pop("input_ids")).detach()
    return wrapped(encoder, {"inputs_embeds": embedded, **text})[:2]


def resnet18():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    crop = timm.data.create_transform(**config, is_training=True, color_jitter=0, scale=(0.4, 1))
    photographs = [Image.fromarray(getattr(skimage.data, name)()) for name in PHOTOGRAPHS]
    return model, [{"image": crop(each)[None]} for _ in range(6) for each in photographs]


def save(folder, model, inputs):
    folder.mkdir(parents=True)
    np.savez(folder / "inputs.npz", **{name: x.numpy() for name, x in inputs.items()})
    names = {"input_names": list(inputs), "output_names": ["output"]}
    path = folder / "model.onnx"
    torch.onnx.export(model, tuple(inputs.values()), path, opset_version=16, dynamo=False, **names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    save(folder / "t5_encoder", *t5(blocks=6))
    save(folder / "t5_two_blocks", *t5(blocks=2))
    model, (first, *others) = resnet18()
    save(folder / "resnet18", model, first)
    (folder / "resnet18/calibration").mkdir()
    for number, sample in enumerate(others):
        np.savez(folder / f"resnet18/calibration/{number}.npz", image=sample["image"].numpy())


if __name__ == "__main__":
    main()
