"""Runs libraries on ONNX Runtime and on `weldnn.ort`, compares their results and prints the times.

Each library is a generator, which loads it and then yields the result of one request after another.
"""

import argparse
import contextlib
import importlib
import importlib.resources
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

SENTENCES = [
    "The ferry leaves at seven.",
    "A cold wind blew across the harbour all night.",
    "Please bring the blue folder.",
    "Nobody had counted the boats since the storm in March.",
    "It was worth the wait.",
    "Turn left at the bakery, and follow the river.",
]
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
ENCODER, GENERATOR = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
ENGINES = "onnxruntime", "weldnn.ort"


def rapidocr(folder):
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr_onnxruntime import RapidOCR

    reader, font = RapidOCR(), ImageFont.load_default(28)
    for first in range(len(SENTENCES) - 1):
        page = Image.new("RGB", (800 + 32 * first, 736), "white")
        text = "\n".join(SENTENCES[first : first + 3])
        ImageDraw.Draw(page).multiline_text((20, 40), text, "black", font, spacing=40)
        boxes, lines, scores = zip(*reader(np.asarray(page))[0], strict=True)
        yield {"boxes": (boxes, 1), "lines": (lines, None), "scores": (scores, 1e-3)}


def ultralytics(folder):
    from ultralytics import YOLO
    from ultralytics.utils import ASSETS

    detector = YOLO(folder / "yolo11n.onnx", task="detect")
    for image in sorted(ASSETS.glob("*.jpg")) * 3:
        boxes = detector(image, max_det=10, verbose=False)[0].boxes.numpy()
        yield {"boxes": (boxes.xyxy, 1), "classes": (boxes.cls, 0), "scores": (boxes.conf, 1e-3)}


def piper(folder):
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(folder / VOICE[1])
    no_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    for sentence in SENTENCES:
        (chunk,) = voice.synthesize(sentence, no_noise)
        yield {"samples": (chunk.audio_float_array, 5e-3)}


def faster_whisper(folder):
    from faster_whisper.vad import VadOptions, get_speech_timestamps, get_vad_model

    speech, options = np.load(folder / "speech.npy"), VadOptions(min_silence_duration_ms=300)
    for parts in range(1, 7):
        audio = speech[: len(speech) * parts // 6 // 512 * 512]
        spans = [(span["start"], span["end"]) for span in get_speech_timestamps(audio, options)]
        yield {"spans": (spans, 0), "probabilities": (get_vad_model()(audio.copy()), 1e-4)}


def optimum_encoder(folder):
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder / ENCODER)
    model = ORTModelForFeatureExtraction.from_pretrained(folder / ENCODER)
    for first in range(len(SENTENCES)):
        model.use_io_binding = first % 2 == 1
        batch = tokenizer(SENTENCES[first : first + 3], padding=True, return_tensors="pt")
        yield {"states": (model(**batch).last_hidden_state.numpy(), 1e-4)}


def optimum_generator(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder / GENERATOR)
    model = ORTModelForCausalLM.from_pretrained(folder / GENERATOR)
    for number, sentence in enumerate(SENTENCES):
        model.use_io_binding = number % 2 == 1
        result = model.generate(
            **tokenizer(sentence, return_tensors="pt"),
            max_new_tokens=12,
            pad_token_id=tokenizer.eos_token_id,
            output_logits=True,
            return_dict_in_generate=True,
        )
        text = tokenizer.decode(result.sequences[0])
        yield {"text": (text, None), "logits": (np.stack(result.logits), 2e-3)}


def nudenet(folder):
    """A cup of coffee gives no detections, so the network's own output is compared too."""
    import cv2
    from nudenet import NudeDetector

    detector, outputs = NudeDetector(), []
    run = detector.onnx_session.run

    def recording(*arguments):
        outputs[:] = run(*arguments)
        return outputs

    detector.onnx_session.run = recording
    photograph = cv2.imread(str(importlib.resources.files("weldnn") / "cli/data/espresso.jpg"))
    for count in 1, 1, 2, 3, 4, 1:
        images = [np.rot90(photograph, turns).copy() for turns in range(count)]
        classes = [[found["class"] for found in image] for image in detector.detect_batch(images)]
        boxes, scores = np.split(outputs[0], [4], axis=1)
        yield {"classes": (repr(classes), None), "boxes": (boxes, 1e-2), "scores": (scores, 1e-4)}


def export_transformer(name, task, folder):
    if not (folder / name / "model.onnx").exists():
        from optimum.exporters.onnx import main_export

        main_export(name, folder / name, task, library_name="transformers")


def fetch_voice(folder):
    from huggingface_hub import hf_hub_download

    for suffix in "", ".json":
        hf_hub_download(VOICE[0], VOICE[1] + suffix, local_dir=folder)


def record_speech(folder):
    """Piper's sentences at 16 kHz, with a second of silence after each."""
    if not (folder / "speech.npy").exists():
        fetch_voice(folder)
        rate = 22050
        speech = np.concatenate([np.pad(r["samples"][0], (0, rate)) for r in piper(folder)])
        moments = np.arange(0, len(speech), rate / 16000)
        resampled = np.interp(moments, np.arange(len(speech)), speech)
        np.save(folder / "speech.npy", resampled.astype(np.float32))


def export_detector(folder):
    """With seeded weights, and norms that are fitted to a photograph so that scores differ."""
    if (folder / "yolo11n.onnx").exists():
        return
    import torch
    from PIL import Image
    from ultralytics import YOLO
    from ultralytics.utils import ASSETS

    def admit_few(layer, _, logits):
        """One place in fifty passes the default confidence of 0.25, so suppression is quick."""
        layer.bias += np.log(0.25 / 0.75) - logits.amax(1).quantile(0.98)

    torch.manual_seed(0)
    detector = YOLO("yolo11n.yaml")
    photograph = np.array(Image.open(ASSETS / "bus.jpg").resize((640, 640)), np.float32) / 255
    with torch.no_grad():
        for layer in detector.model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
                layer.weight.fill_(0.5)
        classifiers = detector.model.model[-1].cv3
        hooks = [layers[-1].register_forward_hook(admit_few) for layers in classifiers]
        detector.model.train()(torch.from_numpy(photograph).permute(2, 0, 1)[None])
    for hook in hooks:
        hook.remove()
    with contextlib.chdir(folder):
        detector.export(format="onnx", simplify=False, verbose=False)


LIBRARIES = {  # each with what to import before the clock starts, and what makes its files
    "rapidocr": (rapidocr, "rapidocr_onnxruntime", None),
    "ultralytics": (ultralytics, "ultralytics.models.yolo", export_detector),
    "piper": (piper, "piper", fetch_voice),
    "faster-whisper": (faster_whisper, "faster_whisper", record_speech),
    "optimum-encoder": (
        optimum_encoder,
        "optimum.onnxruntime.modeling",
        partial(export_transformer, ENCODER, "feature-extraction"),
    ),
    "optimum-generator": (
        optimum_generator,
        "optimum.onnxruntime.modeling_decoder",
        partial(export_transformer, GENERATOR, "text-generation-with-past"),
    ),
    "nudenet": (nudenet, "nudenet", None),
}


def serve(name, engine, folder):
    """The results, and the seconds up to the first and for the others."""
    if engine == "weldnn.ort":
        importlib.import_module(engine).install()
    requests, package, _ = LIBRARIES[name]
    importlib.import_module(package)
    results, moments = [], [time.perf_counter()]
    for result in requests(folder):
        results.append(result)
        moments.append(time.perf_counter())
    assert sys.modules["onnxruntime"].__name__ == engine
    return results, moments[1] - moments[0], moments[-1] - moments[1]


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def differences(expected, found):
    """A result names its parts, each with the error that it may have. None is for text."""
    for number, (theirs, ours) in enumerate(zip(expected, found, strict=True)):
        for part, (value, tolerance) in theirs.items():
            a, b = np.asarray(value), np.asarray(ours[part][0])
            if a.shape != b.shape or not a.size:
                yield f"request {number}: {part} have shapes {a.shape} and {b.shape}"
            elif tolerance is None:
                if (a != b).any():
                    yield f"request {number}: {part} are {a} and {b}"
            elif not (error := np.abs(a - b).max()) <= tolerance:
                yield f"request {number}: {part} differ by {error:.2g}, past {tolerance}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(LIBRARIES)}; else all")
    parser.add_argument("--folder", type=Path, default="build/libraries", help="for their files")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(LIBRARIES):
        parser.error(f"unknown library {min(unknown)!r}")
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    # Ultralytics is to install nothing, report nothing, and leave the user's settings alone.
    os.environ.update(YOLO_AUTOINSTALL="false", YOLO_OFFLINE="1", YOLO_CONFIG_DIR=str(folder))
    rows, faults = [("seconds", "", "load and first", "later requests")], []
    for name in arguments.names or LIBRARIES:
        if prepare := LIBRARIES[name][2]:
            in_a_new_process(prepare, folder)
        runs = [in_a_new_process(serve, name, engine, folder) for engine in ENGINES]
        faults += [f"{name}, {line}" for line in differences(runs[0][0], runs[1][0])]
        for engine, (_, first, later) in zip(ENGINES, runs, strict=True):
            rows.append((name, engine, f"{first:.3f}", f"{later:.3f}"))
    for row in rows:
        print("{:20}{:12}{:>16}{:>16}".format(*row))
    print("\n".join(faults) or "The results agree.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
