"""Joins LibriSpeech's clips by chapter into long recordings, in a folder for each speaker."""

import argparse
from pathlib import Path

import numpy as np
import soundfile

RATE = 16_000


def write_chapters(
    source: Path, out: Path, every: int = 1, transcribed: int = 1, snr: float | None = None
) -> Path:
    """Write one in `every` chapters, with a transcript for one in `transcribed` of those."""
    rng = np.random.default_rng(0)
    for number, listing in enumerate(sorted(source.rglob("*.trans.txt"))[::every]):
        rows = [line.split(" ", 1) for line in listing.read_text().splitlines()]
        clips = [soundfile.read(listing.with_name(f"{name}.flac"))[0] for name, _ in rows]
        audio = np.concatenate(clips)
        if snr is not None:
            audio = audio + rng.normal(0, audio.std() / 10 ** (snr / 20), len(audio))
        speaker, chapter = listing.name.partition(".")[0].split("-")
        (folder := out / speaker).mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"{chapter}.flac", audio.clip(-1, 1), RATE)
        if number % transcribed == 0:
            (folder / f"{chapter}.txt").write_text(" ".join(text for _, text in rows) + "\n")
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="such as LibriSpeech/test-clean")
    parser.add_argument("out", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take one chapter in so many")
    parser.add_argument("--transcribed", type=int, default=1, help="keep one transcript in so many")
    parser.add_argument("--snr", type=float, help="add white noise, so many dB below the speech")
    write_chapters(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
