"""A move is one variant at one place. A mix of moves becomes an ordinary list of swaps."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace

from evalkit.job import Step, Variant

WHOLE = "the whole model"
Scopes = dict[str, list[str]]

_KERNEL_ROLES = dict.fromkeys(("gelu", "silu", "relu"), "activation")
_KERNEL_ROLES |= dict.fromkeys(("layernorm", "rmsnorm"), "norm")


@dataclass(frozen=True)
class Move:
    variant: Variant
    sites: tuple[str, ...]

    @property
    def role(self) -> str:
        return role_of(self.variant)

    def split(self) -> list["Move"]:
        return [replace(self, sites=(site,)) for site in self.sites]


# By role and site.
Mix = dict[tuple[str, str], Variant]


def role_of(variant: Variant) -> str:
    """Return what the variant changes, such as `linear`. A site takes one variant per role."""
    step, *more = variant.steps
    if not more and (kind := step.options.get("replaces")):
        return _KERNEL_ROLES.get(kind, kind)
    return variant.label if more else step.traits.role or variant.label


def timed_sites(variant: Variant, sites: tuple[str, ...], scopes: Scopes) -> tuple[str, ...]:
    """Return where a variant at those sites saves its time. Merging does so in all later blocks."""
    blocks = [site for name, scope in scopes.items() if scope != [name] for site in scope]
    if all(step.traits.role != "merge" for step in variant.steps) or sites[0] not in blocks:
        return sites
    return tuple(itertools.dropwhile(lambda site: site not in sites, blocks))


def can_restrict(step: Step) -> bool:
    """Tell whether the step takes globs that name blocks, and means the same swap by them."""
    is_function = step.traits.code and not step.options["replaces"]
    return "include" in step.options and not is_function and not step.traits.whole_model


def initial_moves(variant: Variant, scopes: Scopes) -> list[Move]:
    """Return a move per stack of blocks or lone layer, or one for all if it cannot be split."""
    step, *more = variant.steps
    if more or not can_restrict(step) or step.options["include"]:
        return [Move(variant, (WHOLE,))]
    wanted = [s for name, s in scopes.items() if s != [name] or role_of(variant) == "linear"]
    return [Move(variant, tuple(sites)) for sites in wanted]


def with_move(mix: Mix, move: Move) -> Mix:
    return mix | {(move.role, site): move.variant for site in move.sites}


def as_variant(mix: Mix, scopes: Scopes) -> Variant:
    """Turn a mix into steps. Blocks are dropped after other lossy swaps, so globs still fit."""
    drops = {
        site: variant.steps[0].options["part"]
        for (role, site), variant in mix.items()
        if role == "drop" and site != WHOLE
    }
    placed: dict[str, list[str]] = defaultdict(list)
    for (role, site), variant in mix.items():
        if role == "drop" or drops.get(site) not in ("block", role):
            placed[variant.label].append(site)
    variants = {variant.label: variant for variant in mix.values()}
    steps: list[Step] = []
    labels = []
    for label in sorted(placed, key=lambda label: _step_order(variants[label], placed[label])):
        variant, sites = variants[label], placed[label]
        if sites == [WHOLE]:
            steps += variant.steps
            labels.append(label)
        else:
            steps += restrict_step(variant.steps[0], sites, scopes)
            labels.append(f"{label}[{_describe_sites(sites, scopes)}]")
    return Variant("+".join(labels) or "none", tuple(steps))


def restrict_step(step: Step, sites: list[str], scopes: Scopes) -> list[Step]:
    """Return steps that apply this step's swap only at `sites`."""
    selected = {name: [s for s in scope if s in sites] for name, scope in scopes.items()}
    if "layers" in step.options:
        return [
            replace(step, options=step.options | {"layers": _indexes(part), "include": [name]})
            for name, part in selected.items()
            if part
        ]
    globs = []
    for name, part in selected.items():
        globs += [name] if part == scopes[name] else part
    return [replace(step, options=step.options | {"include": globs})]


def _step_order(variant: Variant, sites: list[str]) -> tuple[int, str]:
    role, part = role_of(variant), variant.steps[0].options.get("part")
    rank = {"lossless": 4, "compile": 5}.get(role, 3 if part == "block" else 1 if part else 2)
    return (0 if rank == 2 and sites == [WHOLE] else rank), variant.label


def _describe_sites(sites: list[str], scopes: Scopes) -> str:
    parts = []
    for name, scope in scopes.items():
        if used := [site for site in scope if site in sites]:
            words = name.split(".")
            short = next((w for w in words if w in ("encoder", "decoder")), "blocks")
            short = words[-1] if scope == [name] else short
            numbers = [] if used == scope else _indexes(used)
            parts.append(" ".join([short, *map(str, numbers)]))
    return ", ".join(parts)


def _indexes(sites: list[str]) -> list[int]:
    return [int(site.rpartition(".")[2]) for site in sites]
