"""Another checkpoint as the variant. It is loaded in the model's place, so little is left to do."""

from torch import nn

from evalkit.swaps.swap import Coverage


def checkpoint(model: nn.Module, path: str, revision: str | None) -> Coverage:
    coverage = Coverage()
    model.register_forward_hook(coverage.add(path).count)
    if settings := getattr(model.config, "quantization_config", None):
        method = settings["quant_method"] if isinstance(settings, dict) else settings.quant_method
        coverage.notes.append(f"quantized by {getattr(method, 'value', method)}")
    return coverage
