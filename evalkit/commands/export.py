"""`evalkit export`."""

import argparse
import logging
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.text import Text

from evalkit.config.loader import ConfigLoader
from evalkit.config.overrides import flatten_keys, parse_overrides
from evalkit.errors import UsageError, suggest
from evalkit.job import Job
from evalkit.planning.checkpoints import resolve_model
from evalkit.planning.plan import compose_plan
from evalkit.shipping.recipes import Recipe, find_proofs, read_recipes
from evalkit.terminal import note_lines, show, wrap
from evalkit.text import format_size, printable

_KEYS = ("model", "revision", "dtype", "device", "attention", "backend", "trust_remote_code")


def main(arguments: argparse.Namespace) -> int:
    keys, source = parse_overrides(arguments.keys), arguments.variant
    if any(len(values) > 1 for values in keys.values()):
        raise UsageError("export writes one model: give each key one value")
    options = {
        k.removeprefix("variant."): keys.pop(k) for k in list(keys) if k.startswith("variant.")
    }
    policy = keys.pop("policy", [None])[0]
    for key in keys:
        if key not in _KEYS and not key.startswith("model_args."):
            raise UsageError(f"{key} is no key of export: {suggest(key, [*_KEYS, 'policy'])}")
    recipes = read_recipes(source, arguments.config_dir, policy and str(policy), options)
    recipes, job = _choose_loading(recipes, {key: values[0] for key, values in keys.items()})
    any_task = replace(job.task, architectures=["*"])
    job = replace(job, model=resolve_model(replace(job, task=any_task)))

    # transformers imports torchao, which complains of GPU libraries that it does not need.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno > logging.WARNING)
    import transformers

    from evalkit.shipping.exporting import export

    transformers.logging.disable_progress_bar()
    output, is_judged = Path(arguments.output).expanduser(), recipes[0].is_judged
    packed, proofs = arguments.format == "compressed-tensors", find_proofs(recipes[0], source)
    exported = export(recipes, job, proofs, output, arguments.allow_files, packed)
    place = shlex.quote(str(output))
    lines = wrap(f"Exported {exported.variant} on {job.model.name} to {place}", "", "bold green")
    lines += wrap(f"It needs {' and '.join(exported.requirements)}, and no evalkit.", "", "")
    if packed:
        size = format_size(sum(file.stat().st_size for file in output.glob("*.safetensors")))
        use = f"It is a checkpoint of {size}, for vLLM or from_pretrained."
    else:
        use = f"load() in {place}/load.py gives the model."
    lines += wrap(f"{use} Its self-test passed here.", "", "")
    if exported.copied:
        lines += wrap("It holds these files of yours:", "", "")
        lines += [Text(f"  {printable(name)}") for name in exported.copied]
    if exported.is_checkpoint and not packed:
        lines += wrap("The folder is also a plain checkpoint, for from_pretrained.", "", "")
    if not is_judged:
        exported.warnings.append(
            "nothing says that it is approved: export a record or a search's winner"
        )
    lines += note_lines(exported.warnings)
    show(Text("\n").join(lines))
    return 0


def _choose_loading(recipes: list[Recipe], given: dict[str, Any]) -> tuple[list[Recipe], Job]:
    """Return the recipes that fit the keys, and a job that loads the model as they judged it."""
    from evalkit.measure.device import choose_device

    def keys_of(recipe: Recipe) -> dict[str, Any]:
        return dict(flatten_keys(recipe.provenance.keys))

    def conflicts(recipe: Recipe) -> list[str]:
        # The checkpoint may have moved: its files are compared later.
        judged, free = keys_of(recipe), ("model", "revision", "device")
        return [k for k in given if judged and k not in free and given[k] != judged.get(k)]

    def job_for(keys: dict[str, Any]) -> Job:
        sweeps = {key: [value] for key, value in keys.items() if value not in (None, {})}
        sweeps |= {"data": ["demo"], "variant": [["none"]]}
        return compose_plan(ConfigLoader(), sweeps).jobs[0]

    names = dict.fromkeys(r.provenance.keys["model"] for r in recipes if r.provenance.keys)
    if len(names) != 1 and "model" not in given:
        choice = f"one of {', '.join(names)}" if names else "a Hub id or a folder"
        raise UsageError(f"export needs model=, {choice}")
    asked = job_for({"model": "any", "device": given.get("device")}).model.device
    device = choose_device(asked).type
    name = Path(str(given.get("model", ""))).name

    def distance(recipe: Recipe) -> tuple[bool, bool, int]:
        is_other_device = recipe.provenance.machine.get("device") != device
        return recipe.provenance.model != name, is_other_device, len(conflicts(recipe))

    best = min(recipes, key=distance)
    judged = keys_of(best)
    if conflicts(best):
        key = conflicts(best)[0]
        raise UsageError(
            f"it was judged with {key}={judged.get(key)}: leave out {key}={given[key]}"
        )
    judged["device"] = best.provenance.machine.get("device")
    if given.get("model", judged.get("model")) != judged.get("model"):
        judged.pop("revision", None)
    fitting = [recipe for recipe in recipes if recipe.provenance.keys == best.provenance.keys]
    return fitting, job_for(judged | given)
