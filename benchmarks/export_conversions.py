"""Export the pretrained FP32 models of conversions.py, each with samples to give and to hold back.

Needs what export_pretrained.py does, and scikit-image for its photographs.
"""

import argparse
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import skimage.data
import torch
import transformers
from PIL import Image

from benchmarks import export_pretrained
from benchmarks.export_models import EAGER
from benchmarks.export_pretrained import wrapped
from benchmarks.export_repairs import PHOTOGRAPHS, T5

SENTENCES = (
    *export_pretrained.SENTENCES,
    "translate English to German: The house by the river was sold in 1987.",
    "Why does nobody measure before they optimise?",
    "summarize: Rain fell all week, the roads closed, and the harvest was put off until October.",
    "She paid $4.50 for two apples and a loaf of rye.",
    "def main(): return sorted(set(names), key=len)",
    "No.",
)
TOKENS, CROP = 32, 300


def texts(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": "max_length", "max_length": TOKENS, "return_tensors": "pt"}
    return [dict(tokenizer([each], **options)) for each in SENTENCES]


def crops(name, **options):
    """Take two corners of each photograph, so that the two halves share no photograph."""
    processor = transformers.AutoImageProcessor.from_pretrained(name, **options)
    whole = [getattr(skimage.data, each)() for each in PHOTOGRAPHS]
    corners = [x for each in whole for x in (each[:CROP, :CROP], each[-CROP:, -CROP:])]
    processed = [processor(Image.fromarray(each), return_tensors="pt") for each in corners]
    return [{"pixel_values": each.pixel_values} for each in processed]


def t5_encoder(_):
    model = transformers.T5EncoderModel.from_pretrained(T5, **EAGER)
    return wrapped(model, (samples := texts(T5))[0])[0], samples


def distilgpt2(_, name="distilbert/distilgpt2"):
    model = transformers.AutoModel.from_pretrained(name, **EAGER)
    return wrapped(model, (samples := texts(name))[0], use_cache=False)[0], samples


def dinov2_small(_, name="facebook/dinov2-small"):
    model = transformers.AutoModel.from_pretrained(name, **EAGER)
    return wrapped(model, (samples := crops(name))[0])[0], samples


def detr(_, name="facebook/detr-resnet-50"):
    model = transformers.AutoModelForObjectDetection.from_pretrained(name, **EAGER)
    samples = crops(name, size={"shortest_edge": 320, "longest_edge": 640})
    return wrapped(model, samples[0], ("logits", "pred_boxes"))[0], samples


def whisper_encoder(clips):
    heard = [export_pretrained.whisper(SimpleNamespace(speech=each)) for each in clips]
    samples = [{"input_features": features} for _, features in heard]
    return wrapped(heard[0][0].model.encoder, samples[0])[0], samples


MODELS = {x.__name__: x for x in (t5_encoder, whisper_encoder, dinov2_small, detr, distilgpt2)}


def save(case, model, samples):
    for number, sample in enumerate(samples):
        folder = case / ("given" if number < len(samples) / 2 else "unseen")
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / f"{number}.npz", **{name: x.numpy() for name, x in sample.items()})
    names = {"input_names": list(samples[0]), "output_names": list(model.outputs)}
    first = tuple(samples[0].values())
    torch.onnx.export(model, first, case / "model.onnx", opset_version=17, dynamo=False, **names)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("speech", type=Path, nargs="+", help="two or more mono WAV files")
    args = parser.parse_args()
    for name, load in MODELS.items():
        save(args.folder / name, *load(args.speech))


if __name__ == "__main__":
    main()
