"""Export pretrained models from Hugging Face, with real inputs, as cases for cases.py.

Needs PyTorch, transformers, timm, Pillow and SciPy. Each model is written in FP32 and as FP16.
"""

import argparse
from pathlib import Path

import timm
import torch
import transformers
from PIL import Image
from scipy import signal
from scipy.io import wavfile

from benchmarks.export_models import EAGER, save_cases

SENTENCES = [
    "The engine gives wrong results at some widths, but only after the driver was upgraded.",
    "It turned out to be rounding.",
]
SAMPLE_RATE = 16000


class ByPosition(torch.nn.Module):
    """A transformers model, with tuples in the place of its keywords and its result."""

    def __init__(self, inner, inputs, outputs, **fixed):
        super().__init__()
        self.inner, self.inputs, self.outputs, self.fixed = inner, list(inputs), outputs, fixed

    def forward(self, *tensors):
        result = self.inner(**dict(zip(self.inputs, tensors, strict=True)), **self.fixed)
        return tuple(result[name] for name in self.outputs)


def wrapped(model, inputs, outputs=("last_hidden_state",), **fixed):
    return ByPosition(model, inputs, outputs, **fixed).eval(), dict(inputs), outputs


def pixels(name, args, **options):
    processor = transformers.AutoImageProcessor.from_pretrained(name, **options)
    image = Image.open(args.image).convert("RGB")
    return {"pixel_values": processor(image, return_tensors="pt").pixel_values}


def tokens(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    return {key: batch[key] for key in ("input_ids", "attention_mask")}


def whisper(args, name="openai/whisper-tiny"):
    rate, sound = wavfile.read(args.speech)
    sound = signal.resample_poly(sound / abs(sound).max(), SAMPLE_RATE, rate)
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(sound, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    return transformers.WhisperForConditionalGeneration.from_pretrained(name, **EAGER), features


def dinov2_small(args, name="facebook/dinov2-small"):
    return wrapped(transformers.AutoModel.from_pretrained(name, **EAGER), pixels(name, args))


def detr(args, name="facebook/detr-resnet-50"):
    model = transformers.AutoModelForObjectDetection.from_pretrained(name, **EAGER)
    size = {"shortest_edge": 320, "longest_edge": 640}
    return wrapped(model, pixels(name, args, size=size), ("logits", "pred_boxes"))


def resnet50(args, name="microsoft/resnet-50"):
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return wrapped(model, pixels(name, args), ("logits",))


def resnet18(args):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model, {"image": prepare(Image.open(args.image).convert("RGB"))[None]}


def minilm(_, name="sentence-transformers/all-MiniLM-L6-v2"):
    return wrapped(transformers.AutoModel.from_pretrained(name, **EAGER), tokens(name))


def distilgpt2(_, name="distilbert/distilgpt2"):
    model = transformers.AutoModel.from_pretrained(name, **EAGER)
    return wrapped(model, tokens(name), use_cache=False)


def whisper_encoder(args):
    model, features = whisper(args)
    return wrapped(model.model.encoder, {"input_features": features})


def whisper_decoder(args):
    model, features = whisper(args)
    with torch.no_grad():
        heard = model.model.encoder(features).last_hidden_state
        inputs = {"input_ids": model.generate(features).clone(), "encoder_hidden_states": heard}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    return wrapped(model.model.decoder, inputs, use_cache=False)


VISION = (dinov2_small, detr, resnet18, resnet50)
MODELS = {x.__name__: x for x in (*VISION, minilm, distilgpt2, whisper_encoder, whisper_decoder)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("image", type=Path, help="a photograph")
    parser.add_argument("speech", type=Path, help="a mono WAV file")
    parser.add_argument("names", nargs="*", default=list(MODELS))
    args = parser.parse_args()
    for name in args.names:
        save_cases(args.folder, name, *MODELS[name](args))


if __name__ == "__main__":
    main()
