"""Turns the keys for sampling, and what a task itself asks for, into a way to sample."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from evalkit.data.sample import Sample
from evalkit.errors import EvalkitError
from evalkit.files import digest
from evalkit.job import Job
from evalkit.runtimes.sampling import Sampling

Temperature = Annotated[float, Field(ge=0, le=100)] | None
TopP = Annotated[float, Field(gt=0, le=1)] | None
TopK = Annotated[int, Field(ge=0)] | None
MinP = Annotated[float, Field(ge=0, le=1)] | None
Repeats = Annotated[int, Field(ge=1, le=1024)] | None
# At less, the scaled logits could overflow, and all but ties are decided anyway.
_LEAST_TEMPERATURE = 1e-5


@dataclass(frozen=True)
class SamplingKeys:
    """Holds what the user has set. A key that is None is left to the task."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeats: int | None = None

    def settle(self, job: Job, beams: int, asked: Mapping[str, Any]) -> Sampling | None:
        """Return how to sample, or None to decode greedily. The keys win over what is `asked`."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        values = {name: value for name, value in asked.items() if value is not None} | given
        if "temperature" not in values and given and given != {"repeats": 1}:
            raise EvalkitError(f"{min(given)} is for sampling: set a temperature too, such as 0.7")
        if values.get("temperature", 0) < _LEAST_TEMPERATURE:
            return None
        if beams > 1:
            raise EvalkitError("a beam search cannot sample: set beams=1, or temperature=0")
        unshared = [step.name for step in job.steps if step.traits.draws_noise]
        if unshared and (job.metric == "flips" or job.data.reference == "baseline"):
            raise EvalkitError(
                f"{unshared[0]} samples by its own noise, so its answers would differ from the "
                "baseline's by chance: score against references, or set temperature=0"
            )
        filters = max(0, values.get("top_k", 0)), values.get("top_p", 1.0), values.get("min_p", 0.0)
        # A server beside a GGUF file is taken to be llama.cpp's.
        is_llama_cpp = job.variant.is_gguf or (job.variant.is_remote and job.baseline.is_gguf)
        return Sampling(values["temperature"], *filters, filters_first=is_llama_cpp)

    def repeat(self, sample: Sample, sampling: Sampling | None, seed: int) -> list[Sample]:
        """Return the sample once for each repeat, with the seed of that repeat's noise."""
        if sampling is None:
            return [sample]
        copies = []
        for number in range(self.repeats or 1):
            noise = noise_seed(seed, sample.digest, number)
            name = f"{sample.id}, repeat {number + 1}" if number else sample.id
            variation = digest(sample.variation, noise, asdict(sampling))
            copies.append(
                replace(sample, id=name, input=sample.input | {"seed": noise}, variation=variation)
            )
        return copies


def noise_seed(*values: Any) -> int:
    return int(digest(*values)[:15], 16)
