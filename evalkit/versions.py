"""The version of each built-in task, scorer and swap. A record pins those that it used.

When a change can alter a part's outputs or a verdict, add a line to CHANGES that says how: its
version is one more than its number of lines. Records made before then turn stale, with that line
as the reason. tests/test_versions.py fails when outputs change and the version does not.
"""

import functools
from collections.abc import Iterable
from typing import Any

import yaml

from evalkit.gate.metrics import METRICS, listed_name
from evalkit.job import SIDES, is_built_in
from evalkit.scoring.normalizers import NORMALIZERS
from evalkit.traits import BUILT_IN, built_in_variants

_CAUSAL = "it checks that later tokens cannot be read, and that the cache scores the same"
_LENGTH = "outputs that got shorter do not count as speed"
_LOOPS = "loops are stopped or allowed for"
_FIRST_REFERENCE = "of several references, the first gives the length"
_END_TOKENS = "a checkpoint that has lost an end token runs on"
_EMBEDDER = "it follows the chat template and the lengths that sentence-transformers has saved"
_SHARP_S = "STRASSE and Straße are one word"
_THOUGHTS = "a thought is no answer"
USERS_CODE = "the tracking of your code"

CHANGES: dict[str, list[str]] = {
    "task transcribe": [
        f"{_LENGTH}, and a NeMo clip ends at its duration",
        f"{_LOOPS}, and Whisper is no longer told that every clip is English",
        "with chunk_seconds, CTC models hear every chunk, and very long recordings are cut",
    ],
    "task Generate": [
        f"{_LENGTH}, forced ends count as runaways, and chats have a fixed date",
        _LOOPS,
        _END_TOKENS,
        f"a conversation's last answer leaves its prompt, and {_THOUGHTS}",
    ],
    "task harness_task": [
        f"{_END_TOKENS}, and a model that always gives one answer must fail",
        f"a text gets all of its opening tokens, {_THOUGHTS}, and a task may ask for sampling",
    ],
    "task Retrieval": [
        "a swap must pass with a new index and with the baseline's",
        f"{_EMBEDDER}, and no query finds itself",
    ],
    "task Image": ["16-bit images are scaled to 8 bits"],
    "task Similarity": [_EMBEDDER],
    "task Perplexity": [_CAUSAL],
    "task Chat": [
        "it reads the model's whole context, and scores at most 8,192 tokens of a row",
        "tool calls and thoughts are scored",
    ],
    "task Choice": [f"{_CAUSAL}, and a label such as `a` may be a choice's text"],
    "task LastWord": [_CAUSAL],
    "runtime CTranslate2": ["it follows the generation config, such as a forced first token"],
    "runtime Server": ["a reply that reaches the limit makes no other reply a runaway"],
    "metric bleu": ["Thai, Japanese and other scripts without spaces are split into characters"],
    "metric wer": [_FIRST_REFERENCE],
    "metric cer": [_FIRST_REFERENCE],
    "metric f1": ["scripts without spaces are split into characters"],
    "normalizer general": ["it drops tags such as <unk>, and folds Turkish letter case", _SHARP_S],
    "normalizer answer": [_SHARP_S],
    "swap fused_norm": ["it keeps Gemma's 1 + weight in bfloat16"],
    "swap int4": [
        "on a GPU, backend=torch takes the packed kernel, which rounds to bfloat16",
        "zero is one of each group's levels, as in the formats of serving engines",
    ],
    USERS_CODE: ["it records the files and variables that your code really reads"],
}


@functools.cache
def built_in_parts() -> list[str]:
    tasks = (yaml.safe_load(file.read_bytes()) for file in sorted(BUILT_IN.glob("task/*.yaml")))
    parts = _part_names("task", (task["source"] for task in tasks if "source" in task))
    for target, variant in built_in_variants().items():
        if variant.traits.kind != "checkpoint":
            parts += _part_names(variant.traits.kind, [target])
    parts += [f"metric {name}" for name in (*METRICS, "squad_f1")]
    return [*parts, *(f"normalizer {name}" for name in NORMALIZERS), USERS_CODE]


def parts_used(config: dict[str, Any], metric: str) -> list[str]:
    """Return the built-in parts that a record's job uses. `metric` is what `auto` stood for."""
    task = config["task"]
    steps = [*config["baseline"]["steps"], *config["variant"]["steps"]]
    runtimes = [runtime["swap"] for side in SIDES if (runtime := config[side].get("runtime"))]
    parts = [
        *_part_names("runtime", runtimes),
        *_part_names("task", [task["source"]]),
        *_part_names("swap", (s["swap"] for s in steps)),
    ]
    is_squad = "task Answer" in parts
    metric_name = "squad_f1" if is_squad and metric == "f1" else listed_name(metric)
    parts.append(f"metric {metric_name}")
    normalizer = "squad" if is_squad else task["options"].get("normalizer")
    normalizers = ["general", "whisper_english"] if normalizer == "auto" else [normalizer]
    parts += [f"normalizer {name}" for name in normalizers]
    targets = [task["source"], *(step["swap"] for step in steps)]
    if "swap custom" in parts or ":" in metric or not all(map(is_built_in, targets)):
        parts.append(USERS_CODE)
    return [part for part in dict.fromkeys(parts) if part in built_in_parts()]


def current_versions(parts: Iterable[str]) -> dict[str, int]:
    return {part: 1 + len(CHANGES.get(part, [])) for part in parts}


def describe_changes(pinned: dict[str, int]) -> list[str]:
    changes = []
    for part, version in pinned.items():
        name = part if part == USERS_CODE else f"the {part}"
        if part not in built_in_parts() or version > current_versions([part])[part]:
            changes.append(f"{name} is newer there than here: upgrade evalkit")
        elif since := CHANGES.get(part, [])[version - 1 :]:
            changes.append(f"{name} has changed: {'; '.join(since)}")
    return changes


def _part_names(kind: str, targets: Iterable[str]) -> list[str]:
    return [f"{kind} {target.rpartition(':')[2]}" for target in targets if is_built_in(target)]
