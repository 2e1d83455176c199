"""How much of a variant's true loss shows against a stronger model's transcripts.

It decodes one in four chapters of test-clean, clean and in noise, and writes the counts that
`calibration.py --part recordings` draws from.
"""

import csv
import sys
from pathlib import Path

import helper_path  # noqa: F401
import jiwer
import numpy as np
from chapters import write_chapters
from harness import print_table, run_evalkit
from recorded import AUDIO, POOLS, REFERENCES, read_pool

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import parse_overrides
from evalkit.data.sample import PIECE_SECONDS
from evalkit.measure.references import find_references
from evalkit.measure.session import Session
from evalkit.planning.plan import plan_trials
from evalkit.scoring.edits import split_errors
from evalkit.scoring.normalizers import find_normalizer
from evalkit.store.journal import Journal

MODEL, SNR = "model=openai/whisper-tiny", 10
MODELS = ("openai/whisper-small", "openai/whisper-base", "facebook/wav2vec2-base-960h")
KERNELS = Path(__file__).resolve().with_name("twelve_kernels.py")
VARIANTS = {
    "int8": "int8+lossless",
    "int4": "int4+lossless",
    "gelu_sigmoid": "gelu_sigmoid+int8+lossless",
    "kv_cache": "kv_cache+int8+lossless variant.kv_cache.bits=4",
    "short_head": f"custom+int8+lossless variant.custom.kernel={KERNELS}:short_head "
    "variant.custom.replaces=linear variant.custom.include=proj_out variant.int8.exclude=proj_out",
}
WHOLE_RUN = ["language=en", "timing.enabled=false", "min_speedup=0", "rule=exact", "shapes=tested"]


def decode(data: Path, out: Path) -> tuple[dict[str, dict[str, str]], dict[str, float]]:
    """Return each recording's texts, by who wrote them, and its seconds."""
    texts: dict[str, dict[str, str]] = {}
    for name, keys in VARIANTS.items():
        if not (out / name).exists():
            run_evalkit(out / name, MODEL, f"data={data}", *f"variant={keys}".split(), *WHOLE_RUN)
        samples = Journal(next((out / name).glob("*/journal.jsonl"))).read().samples
        texts["truth"] = {sample["id"]: sample["reference"] for sample in samples}
        texts["baseline"] = {sample["id"]: sample["baseline"]["value"] for sample in samples}
        texts[name] = {sample["id"]: sample["variant"]["value"] for sample in samples}
    return texts, {sample["id"]: sample["length"] for sample in samples}


def label(data: Path, model: str) -> dict[str, str]:
    """Return the transcripts that `reference=` would give the recordings."""
    keys = parse_overrides([MODEL, f"data={data}", f"reference={model}", "columns.reference=null"])
    (job,) = plan_trials(ConfigLoader(), keys, None).jobs
    source = Session(lambda **_: None).open(job)
    return find_references(job, source, lambda **_: None).heard


def write_pool(path: Path, texts: dict[str, dict[str, str]], seconds: dict[str, float]) -> None:
    normalize = find_normalizer("whisper_english")
    pairs = [("truth", name) for name in REFERENCES]
    pairs += [(by, name) for by in ("truth", *REFERENCES) for name in ("baseline", *VARIANTS)]
    rows = []
    for number, recording in enumerate(sorted(seconds)):
        plain = {name: normalize(text[recording]) for name, text in texts.items()}
        edits = {(by, name): jiwer.process_words(plain[by], plain[name]) for by, name in pairs}
        most = max(1, round(seconds[recording] / PIECE_SECONDS))
        count = min(len(split_errors(alignment, most)) for alignment in edits.values())
        for piece in range(count):
            row = {"recording": number}
            for (by, name), alignment in edits.items():
                errors, words = map(int, split_errors(alignment, count)[piece])
                row |= {f"{by}:words": words, f"{by}:{name}": errors}
            rows.append(row)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def print_shares(audio: str) -> None:
    totals = {name: np.sum(column) for name, column in read_pool(audio).items()}

    def wer(by: str, name: str) -> float:
        return 100 * totals[f"{by}:{name}"] / totals[f"{by}:words"]

    rows: list[list[object]] = []
    for name in VARIANTS:
        true, *seen = (wer(by, name) - wer(by, "baseline") for by in ("truth", *REFERENCES))
        rows.append([name, f"{true:.2f}", *(f"{loss:.2f} ({loss / true:.2f})" for loss in seen)])
    rows.append(
        ["the baseline's WER", *(f"{wer(by, 'baseline'):.2f}" for by in ("truth", *REFERENCES))]
    )
    titles = [f"{name} (WER {wer('truth', name):.1f})" for name in REFERENCES]
    print_table([audio, "true loss, pp", *titles], rows)


def main(source: str, out: str) -> None:
    for audio in AUDIO:
        if not (data := Path(out, audio)).exists():
            write_chapters(Path(source), data, every=4, snr=SNR if audio == "noisy" else None)
        texts, seconds = decode(data, Path(out, f"{audio}-runs"))
        texts |= {name: label(data, model) for name, model in zip(REFERENCES, MODELS, strict=True)}
        write_pool(POOLS / f"whisper-long-{audio}.csv", texts, seconds)
        print_shares(audio)


if __name__ == "__main__":
    main(*sys.argv[1:])
