"""Rows and keys of a small job for each text task, on a real checkpoint."""

from support import GPT2, SENTENCES, reviews

T5 = "google-t5/t5-small"
CAPITALS = {
    "France": "Paris",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Spain": "Madrid",
    "England": "London",
}
QUESTIONS = [
    {
        "question": f"What is the capital of {land}?",
        "choices": ["a big red fish", f"It is {city}.", "It is wet"],
        "label": 1,
    }
    for land, city in CAPITALS.items()
]
JOBS = {
    "perplexity": (
        [{"text": text} for text in SENTENCES[:30]],
        [f"model={GPT2}", "window=48", "stride=32"],
    ),
    "sst2": (reviews()[:20], []),
    "choice": (QUESTIONS, [f"model={GPT2}"]),
    "last_word": ([{"text": text} for text in SENTENCES[:20]], [f"model={GPT2}"]),
    "squad": (
        [
            {
                "question": f"What is the capital of {land}?",
                "answer": city,
                "context": " ".join([*SENTENCES[: 12 * n], f"The capital of {land} is {city}."]),
            }
            for n, (land, city) in enumerate(CAPITALS.items())
        ],
        [],
    ),
    "generate": (
        [
            {"source": "The house is small.", "reference": "Das Haus ist klein."},
            {
                "source": "I have a dog and two cats.",
                "reference": "Ich habe einen Hund und zwei Katzen.",
            },
        ],
        [f"model={T5}", "prompt=translate English to German: {input}", "max_new_tokens=24"],
    ),
}
