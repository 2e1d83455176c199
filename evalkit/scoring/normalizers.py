"""Normalizers, which decide what counts as the same text."""

import json
import re
import string
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

from evalkit.errors import UsageError, suggest

NORMALIZERS = ("general", "whisper_english", "answer", "squad", "none")
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
# What transcribers write for things that are no words: <COMMA>, <unk>, [door slams].
_TAG = re.compile(r"<[^<>\s]{1,30}>|\[[^\[\]\d]{1,30}\]")
_NUMBER = re.compile(r"((?:(?<!\w)-)?(?:(?<![\w.])\.)?\d+(?:[.,/:]\d+)*)")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def normalize_general(text: str) -> str:
    """Drop case, tags and punctuation. Combining marks stay: in many scripts they are vowels."""
    text = _fold_case(_TAG.sub(" ", text)).replace("’", "'")
    spaced = "".join(
        " " if unicodedata.category(c)[0] in "PSZ" and c != "'" else c
        for c in text
        if unicodedata.category(c) != "Cf"
    )
    return " ".join(filter(None, (word.strip("'") for word in spaced.split())))


def normalize_answer(text: str) -> str:
    """Normalize as SQuAD does, but for any script's punctuation. Numbers keep sign and point."""
    pieces = _NUMBER.split(_fold_case(text).replace("−", "-"))
    pieces[::2] = [
        "".join(
            c for c in words if c not in string.punctuation and unicodedata.category(c)[0] != "P"
        )
        for words in pieces[::2]
    ]
    pieces[1::2] = [n.replace(",", "") if _THOUSANDS.fullmatch(n) else n for n in pieces[1::2]]
    bare = "".join(pieces)
    return _drop_articles(bare) or bare.strip()  # "A" may be the whole answer


def normalize_squad(text: str) -> str:
    """Drop case, ASCII punctuation and English articles."""
    return _drop_articles("".join(c for c in text.lower() if c not in string.punctuation))


def match_turkish_case(*texts: str) -> list[str]:
    """Turn each capital I into the dotless small one, if any of these texts is Turkish."""
    is_turkish = any("ı" in text or "İ" in text for text in texts)
    return [text.replace("I", "ı") if is_turkish else text for text in texts]


def find_normalizer(name: str, model_folder: Path | None = None) -> Callable[[str], str]:
    if name not in NORMALIZERS:
        raise UsageError(f"normalizer={name} is unknown: {suggest(name, NORMALIZERS)}")
    if name == "whisper_english":
        return _whisper_english(model_folder)
    by_name = {"general": normalize_general, "answer": normalize_answer, "squad": normalize_squad}
    return by_name.get(name, lambda text: " ".join(text.split()))


def is_unspaced(texts: Iterable[str], scripts: tuple[str, ...] = _UNSPACED_SCRIPTS) -> bool:
    """Tell whether over a third of the letters are of a script with no spaces between words."""
    letters = [c for text in texts for c in text[:200] if c.isalpha()]
    unspaced = sum(unicodedata.name(c, "").startswith(scripts) for c in letters)
    return unspaced > len(letters) / 3


def split_words(text: str) -> list[str]:
    """Split at spaces, and take each character of a script with no spaces as a word."""
    if text.isascii():
        return text.split()
    is_alone = {c: unicodedata.name(c, "").startswith(_UNSPACED_SCRIPTS) for c in set(text)}
    return "".join(f" {c} " if is_alone[c] else c for c in text).split()


def _fold_case(text: str) -> str:
    # Python lowers İ to an i with a second dot.
    dotted = unicodedata.normalize("NFKC", text).replace("İ", "i")
    # Folding, unlike lowering, makes STRASSE and Straße one word. It may take accents apart.
    return unicodedata.normalize("NFC", dotted.casefold().replace("i\u0307", "i"))


def _drop_articles(text: str) -> str:
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text).split())


def _whisper_english(model_folder: Path | None) -> Callable[[str], str]:
    """Return Whisper's normalizer, with the checkpoint's spellings or a copy of whisper-tiny's."""
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    if model_folder and (table := model_folder / "normalizer.json").is_file():
        spellings = json.loads(table.read_bytes())
    else:
        shipped = Path(__file__).with_name("whisper_spellings.json")
        spellings = json.loads(shipped.read_bytes())["spellings"]
    normalize = EnglishTextNormalizer(spellings)
    return lambda text: normalize(text).strip()
