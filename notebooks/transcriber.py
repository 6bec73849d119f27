"""A speech-to-text program of two ONNX models, for recording.ipynb."""

import wave

import numpy as np
import onnxruntime
import torch
import transformers

NAME, RATE, MOST_TOKENS = "openai/whisper-tiny", 16000, 60
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


class Encoder(torch.nn.Module):
    """Gives the keys and values that each layer of the decoder reads."""

    def __init__(self, whisper):
        super().__init__()
        self.model = whisper.model

    def forward(self, features):
        heard = self.model.encoder(features).last_hidden_state
        reading = (layer.encoder_attn for layer in self.model.decoder.layers)
        return tuple(
            project(heard).unflatten(2, (x.num_heads, -1)).transpose(1, 2)
            for x in reading
            for project in (x.k_proj, x.v_proj)
        )


class Decoder(torch.nn.Module):
    """Takes new tokens and its cache, and gives the next token's scores and the longer cache."""

    def __init__(self, whisper):
        super().__init__()
        self.decoder, self.scores = whisper.model.decoder, whisper.proj_out

    def forward(self, tokens, *tensors):
        half = len(tensors) // 2
        own, heard = (
            transformers.DynamicCache(zip(each[::2], each[1::2], strict=True))
            for each in (tensors[:half], tensors[half:])
        )
        result = self.decoder(
            tokens,
            encoder_hidden_states=tensors[-1][:, 0],  # It is not read, since the cache has it all.
            past_key_values=transformers.EncoderDecoderCache(own, heard),
        )
        grown = (x for layer in own.layers for x in (layer.keys, layer.values))
        return self.scores(result.last_hidden_state[:, -1]), *grown


def export(folder):
    """Write encoder.onnx and decoder.onnx."""
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(
        NAME, attn_implementation="eager"
    ).eval()
    names = [
        f"{kind}_{n}" for n in range(whisper.config.decoder_layers) for kind in ("key", "value")
    ]
    past, heard, present = ([f"{x}_{name}" for name in names] for x in ("past", "heard", "present"))
    encoder, features = Encoder(whisper).eval(), torch.zeros(1, 80, 3000)
    options = {"external_data": False, "verbose": False}
    torch.onnx.export(encoder, (features,), folder / "encoder.onnx", output_names=heard, **options)
    with torch.no_grad():
        audio = encoder(features)
    cache = [each[:, :, :5].clone() for each in audio]
    new, length = torch.export.Dim("new", max=32), torch.export.Dim("past", min=0, max=400)
    torch.onnx.export(
        Decoder(whisper).eval(),
        (torch.ones(1, 3, dtype=torch.long), *cache, *audio),
        folder / "decoder.onnx",
        input_names=["tokens", *past, *heard],
        output_names=["scores", *present],
        dynamic_shapes=({1: new}, (*[{2: length}] * len(past), *[None] * len(heard))),
        **options,
    )


class Transcriber:
    def __init__(self, folder):
        self.processor = transformers.AutoProcessor.from_pretrained(NAME)
        self.encoder = onnxruntime.InferenceSession(folder / "encoder.onnx")
        self.decoder = onnxruntime.InferenceSession(folder / "decoder.onnx")

    def __call__(self, file):
        """Transcribe a mono, 16-bit WAV file."""
        with wave.open(str(file)) as clip:
            sound = np.frombuffer(clip.readframes(clip.getnframes()), np.int16) / 2**15
            places = np.arange(0, len(sound), clip.getframerate() / RATE)
        sound, tokenizer = np.interp(places, np.arange(len(sound)), sound), self.processor.tokenizer
        features = self.processor(sound, sampling_rate=RATE, return_tensors="np").input_features
        heard = self.encoder.run(None, {"features": features})
        names = [each.name for each in self.decoder.get_inputs()]
        new, cache, said = tokenizer.convert_tokens_to_ids(PROMPT), [x[:, :, :0] for x in heard], []
        while len(said) < MOST_TOKENS and new != [tokenizer.eos_token_id]:
            feed = dict(zip(names, [np.array([new]), *cache, *heard], strict=True))
            scores, *cache = self.decoder.run(None, feed)
            said += (new := [int(scores.argmax())])
        return tokenizer.decode(said, skip_special_tokens=True).strip()
