"""Make cases of published ONNX models that TensorRT-RTX cannot build, with frames for remedies.py.

Needs huggingface_hub, and `pip install --no-deps silero-vad==6.2.0`. The inputs are random.
"""

import argparse
import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.export_refused import save_frames

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
SILERO = "silero_vad", "silero_vad_16k_op15"
CHUNKS = 50


def piper(rng):
    def phonemes(count):  # With the noise's scales at 0, each run gives the same sound.
        fixed = {"input_lengths": np.array([count]), "scales": np.float32([0, 1, 0])}
        return {"input": rng.integers(3, 60, (1, count)), **fixed}

    profile = {"input": [[1, 4], [1, 24], [1, 200]], "input_lengths": [[1]] * 3}
    return hf_hub_download(*PIPER), list(map(phonemes, (24, 5, 120))), profile


def kokoro(rng):
    voice = {"style": np.float32(rng.normal(0, 0.1, (1, 256))), "speed": np.float32([1])}
    texts = (np.array([[0, *rng.integers(20, 120, count - 2), 0]]) for count in (12, 5, 30))
    frames = [{"input_ids": each, **voice} for each in texts]
    return hf_hub_download(*KOKORO), frames, {"input_ids": [[1, 4], [1, 12], [1, 32]]}


def silero(name, rng):
    file = Path(find_spec("silero_vad").origin).parent / "data" / f"{name}.onnx"
    fixed = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    frames = [{"input": np.float32(x), **fixed} for x in rng.normal(0, 0.1, (CHUNKS, 1, 576))]
    sizes = (1, 1, 4)
    return file, frames, {"input": [[n, 576] for n in sizes], "state": [[2, n, 128] for n in sizes]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, rng = parser.parse_args().folder, np.random.default_rng(0)
    cases = {"piper": piper(rng), "kokoro": kokoro(rng)} | {x: silero(x, rng) for x in SILERO}
    for name, (file, frames, profile) in cases.items():
        save_frames(case := folder / name, frames)
        shutil.copy(file, case / "model.onnx")
        np.savez(case / "inputs.npz", **frames[0])
        (case / "case.json").write_text(json.dumps({"profile": profile}))


if __name__ == "__main__":
    main()
