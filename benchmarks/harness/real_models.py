"""Published models, downloaded or exported with `transformers`, and inputs of any size for them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.harness.exports import FOLDER, export
from benchmarks.harness.photographs import photograph_batch
from weldnn.cli.engines import Feeds


@dataclass(frozen=True)
class RealModel:
    path: Callable[[], Path | str]
    feeds: Callable[[np.random.Generator, int], Feeds]
    size: int
    stream: range | None = None
    """The sizes that requests have, if the file leaves them open."""
    noise: Callable[[np.random.Generator, int], Feeds] | None = None
    """Is raced beside `feeds`, if those are photographs."""

    def request(self, number: int) -> Feeds:
        """That of this number in the stream."""
        rng = np.random.default_rng(number)
        return self.feeds(rng, int(rng.choice(self.stream)))


def _tokens(rng: np.random.Generator, length: int) -> Feeds:
    ids = rng.integers(1000, 20000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def _phonemes(rng: np.random.Generator, length: int) -> Feeds:
    """Without noise, so that the engines' results can be compared."""
    ids, scales = rng.integers(14, 60, (1, length)), np.float32([0, 1, 0])
    return {"input": ids, "input_lengths": np.array([length]), "scales": scales}


def _image(rng: np.random.Generator, side: int) -> Feeds:
    return {"x": rng.standard_normal((1, 3, side, side * 4 // 3), np.float32)}


def _photograph(_rng: np.random.Generator, side: int) -> Feeds:
    return {"x": photograph_batch(1, (side, side * 4 // 3))}


def _spectrogram(rng: np.random.Generator, frames: int) -> Feeds:
    return {"x": rng.standard_normal((1, 80, frames), np.float32) / 3}


def _any_image(rng: np.random.Generator, side: int) -> Feeds:
    return {"x": rng.standard_normal((1, 3, side, rng.integers(128, 641)), np.float32)}


def _next_token(rng: np.random.Generator, past: int) -> Feeds:
    lengths = past, past, *[int(rng.integers(5, 60))] * 2
    caches = [rng.standard_normal((1, 8, n, 64), np.float32) / 4 for n in lengths * _T5_LAYERS]
    return {"token": rng.integers(3, 30000, (1, 1)), **dict(zip(_T5_CACHES, caches, strict=True))}


_T5_LAYERS = 6
_T5_CACHES = [
    f"{part}{layer}"
    for layer in range(_T5_LAYERS)
    for part in ("keys", "values", "encoder_keys", "encoder_values")
]


def _t5_decoder() -> Path:
    """One token's step, with the keys and values of the earlier ones and of the encoder."""
    path = FOLDER / "t5-small-decoder.onnx"
    if path.exists():
        return path
    import torch
    from transformers import DynamicCache, EncoderDecoderCache, T5ForConditionalGeneration

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.t5 = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")

        def forward(self, token, *tensors):
            own, cross = (
                DynamicCache([tensors[i : i + 2] for i in range(first, len(tensors), 4)])
                for first in (0, 2)
            )
            encoded = token.new_zeros(1, tensors[2].shape[2], 512, dtype=torch.float32)
            cache = EncoderDecoderCache(own, cross)
            logits = self.t5(
                encoder_outputs=(encoded,), decoder_input_ids=token, past_key_values=cache
            ).logits
            return logits, *(x for layer in own.layers for x in (layer.keys, layer.values))

    feeds = _next_token(np.random.default_rng(0), 4)
    axes = {name: {2: "source" if "encoder" in name else "past"} for name in _T5_CACHES}
    FOLDER.mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        example = tuple(map(torch.from_numpy, feeds.values()))
        torch.onnx.export(
            Step().eval(), example, path, input_names=[*feeds], dynamic_axes=axes, dynamo=False
        )
    return path


def _whisper_encoder() -> Path:
    path = FOLDER / "whisper-tiny-encoder.onnx"
    if not path.exists():
        import torch
        from transformers import WhisperModel

        encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval()
        FOLDER.mkdir(parents=True, exist_ok=True)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            example = (torch.zeros(1, 80, 3000),)
            torch.onnx.export(encoder, example, path, input_names=["x"], dynamo=False)
    return path


_TIMM_NAMES = {
    r"model\.conv1\.": "model.embedder.embedder.convolution.",
    r"model\.bn1\.": "model.embedder.embedder.normalization.",
    **{rf"model\.layer{n + 1}\.": f"model.encoder.stages.{n}.layers." for n in range(4)},
    **{rf"\.conv{n + 1}\.": f".layer.{n}.convolution." for n in range(3)},
    **{rf"\.bn{n + 1}\.": f".layer.{n}.normalization." for n in range(3)},
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def _detr() -> Path:
    """With the ResNet of `transformers` as its backbone, since timm is no dependency."""
    path = FOLDER / "detr-resnet-50.onnx"
    if not path.exists():
        import torch
        from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

        config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
        model, report = DetrForObjectDetection.from_pretrained(
            "facebook/detr-resnet-50",
            config=config,
            key_mapping=_TIMM_NAMES,
            output_loading_info=True,
        )
        assert not report["missing_keys"], report["missing_keys"]
        FOLDER.mkdir(parents=True, exist_ok=True)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            example = (torch.zeros(1, 3, _DETR_HEIGHT, _DETR_HEIGHT * 4 // 3),)
            torch.onnx.export(model.eval(), example, path, input_names=["x"], dynamo=False)
    return path


_DETR_HEIGHT = 384
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
REAL_MODELS = {
    "minilm": RealModel(
        partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        _tokens,
        128,
        range(6, 251),
    ),
    "piper": RealModel(
        partial(hf_hub_download, "rhasspy/piper-voices", _VOICE), _phonemes, 50, range(20, 71)
    ),
    "whisper encoder": RealModel(_whisper_encoder, _spectrogram, 3000),
    "detr": RealModel(_detr, _photograph, _DETR_HEIGHT, noise=_image),
    "resnet18, open sizes": RealModel(
        lambda: export("resnet18", any_size=True).path, _image, 240, range(96, 385)
    ),
    "mobilenetv2, open sizes": RealModel(
        lambda: export("mobilenetv2", any_size=True).path, _any_image, 384, range(128, 641)
    ),
    "t5 decoder": RealModel(_t5_decoder, _next_token, 20, range(1, 65)),
}
STREAMS = [name for name, model in REAL_MODELS.items() if model.stream]
