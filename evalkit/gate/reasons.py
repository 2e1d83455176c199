"""A reason is an answer, and then perhaps the next step. It names every obstacle to a verdict."""

NEXT = ". Next: "


def obstacle(problem: str, remedy: str) -> str:
    return f"{problem}{NEXT}{remedy}"


def join_reasons(*reasons: str | None, by: str = "; also, ", then: str = "; and ") -> str:
    """Join the answers into one sentence, and their next steps into another."""
    parts = [reason.partition(NEXT) for reason in dict.fromkeys(reasons) if reason]
    answer = by.join(answer for answer, _, _ in parts)
    steps = then.join(step for _, _, step in parts if step)
    return obstacle(answer, steps) if steps else answer
