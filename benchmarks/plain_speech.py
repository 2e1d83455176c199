"""The script that evalkit is timed against: transformers and jiwer, each model on every clip."""

import json
import sys

import jiwer
import soundfile
import torch
import transformers

from evalkit.swaps import activations, drop_layers, quantized, whisper_padding
from evalkit.swaps.swap import Context
from evalkit.worker.heap import keep_freed_memory

MODEL, BATCH_SIZE = "openai/whisper-tiny", 8
ALL = {"include": [], "exclude": []}
VARIANTS = {
    "baseline": lambda model: None,
    "int8": lambda model: quantized.int8(model, None, 1, **ALL, context=Context()),
    "gelu_sigmoid": lambda model: activations.gelu_sigmoid(model, **ALL, context=Context()),
    "relu": lambda model: activations.relu(model, **ALL),
    "drop_layers": lambda model: drop_layers.drop_layers(model, [-2], "block", **ALL),
    "crop_audio": lambda model: whisper_padding.crop_audio(model, 5.0, **ALL),
    "merge_silence": lambda model: whisper_padding.merge_silence(model, 8, 1.0, **ALL),
}
DECODING = {"language": "en", "task": "transcribe", "force_unique_generate_call": True}


def main() -> None:
    keep_freed_memory()  # the allocator setting that evalkit's workers use
    transformers.logging.set_verbosity_error()
    clips = sorted(json.loads(sys.argv[1]), key=lambda clip: clip["seconds"])
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    audio = [soundfile.read(clip["audio"], dtype="float32")[0] for clip in clips]
    features = processor(audio, sampling_rate=16_000, return_tensors="pt").input_features
    normalize = processor.tokenizer.normalize
    references = [normalize(clip["text"]) for clip in clips]
    for name, change in VARIANTS.items():
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(MODEL).eval()
        change(model)
        texts = []
        with torch.inference_mode():
            for batch in features.split(BATCH_SIZE):
                tokens = model.generate(batch, **DECODING)
                texts += processor.batch_decode(tokens, skip_special_tokens=True)
        print(name, f"WER {100 * jiwer.wer(references, [*map(normalize, texts)]):.2f}", flush=True)


if __name__ == "__main__":
    main()
