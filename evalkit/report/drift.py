"""Words how a variant's KL is spread over the tokens, and what half precision would give."""

from typing import Any

# A larger multiple tells a reader nothing more.
_MOST_TIMES = 1000


def describe_spread(divergence: dict[str, Any]) -> str:
    return "KL median {median:.2g}, p99 {p99:.2g}, max {max:.2g}".format(**divergence)


def drift_lines(divergence: dict[str, Any]) -> list[str]:
    """Return lines on the mean's scale, and on its course over the text."""
    stretches = ("{first:,}-{last:,}: {kl:.2g}".format(**s) for s in divergence["by_position"])
    lines = [f"mean KL by position in the text: {', '.join(stretches)}"]
    if rounding := divergence["rounding"]:
        line = "for scale, {by} alone gives the baseline a KL of {kl:.2g}".format(**rounding)
        if 0 < rounding["kl"] < divergence["kl"] < _MOST_TIMES * rounding["kl"]:
            line += f", and this is {divergence['kl'] / rounding['kl']:.1f} times that"
        lines.insert(0, line)
    return lines


def worst_token_lines(divergence: dict[str, Any]) -> list[str]:
    lines = []
    for token in divergence["worst_tokens"]:
        picks = ("{} {!r} at {:.0%}".format(side, *token[side]) for side in ("baseline", "variant"))
        lines.append("KL {kl:.2g} at position {position:,} of {sample}".format(**token))
        lines += [f"  after:     {token['context']!r}", f"  likeliest: {', '.join(picks)}"]
    return lines
