"""Fetches a Hub model's files by name, as transformers does: a mirror may serve no listing."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from evalkit.errors import EvalkitError, summarize
from evalkit.store.model_files import WEIGHT_FILES, read_shard_names

# What transformers asks for beside the weights. A test holds this to its tokenizers' own lists.
SETTINGS_FILES = (
    "added_tokens.json", "bpe.codes", "byte_maps.json", "chat_template.jinja", "chat_template.json",
    "dict.txt", "emoji.json", "entity_vocab.json", "generation_config.json", "merges.txt",
    "normalizer.json", "preprocessor_config.json", "processor_config.json", "prophetnet.tokenizer",
    "sentencepiece.bpe.model", "sentencepiece.model", "source.spm", "special_tokens_map.json",
    "spiece.model", "spm.model", "spm_char.model", "target.spm", "target_vocab.json", "tekken.json",
    "tiktoken.model", "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json",
    "vocab.txt", "vocab-src.json", "vocab-tgt.json", "word_pronunciation.json", "word_shape.json",
)  # fmt: skip
_EMBEDDER_FILES = (
    "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json",
    "2_Normalize/config.json",
)  # fmt: skip
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w*)\s+import\s+(\w*)", re.MULTILINE)
_PARALLEL_DOWNLOADS = 8


class HubModel:
    """Holds one commit of a repository in the Hub's cache. Offline, what is cached must do."""

    def __init__(self, name: str, revision: str | None) -> None:
        """Resolve the revision, and download the config and tokenizer files but no weights."""
        import huggingface_hub as hub
        from huggingface_hub.errors import HFValidationError
        from huggingface_hub.utils import disable_progress_bars, logging

        self._name, self._revision = name, revision
        self._unreachable: Exception | None = None
        logging.set_verbosity_error()
        disable_progress_bars()
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json", revision=revision))
            config = hub.hf_hub_download(name, "config.json", revision=revision)
        except HFValidationError:
            raise EvalkitError(
                f"the model {name} does not exist: give a folder or a Hub id"
            ) from None
        except Exception as error:
            self._unreachable = error
            cached = hub.try_to_load_from_cache(name, "config.json", revision=revision)
            if not isinstance(cached, str):
                raise self._failure("it", error) from None
            config = cached
        self.folder = Path(config).parent
        if "modules.json" in self._fetch([*SETTINGS_FILES, "modules.json"]):
            self._fetch(_EMBEDDER_FILES)

    def fetch_weights(self) -> None:
        from huggingface_hub.utils import enable_progress_bars

        if self._fetch(["adapter_config.json"]):
            self._fetch(["adapter_model.safetensors", "adapter_model.bin"])
        enable_progress_bars()
        for name in WEIGHT_FILES:
            if self._fetch([name]):
                return
            if self._fetch([index := f"{name}.index.json"]):
                return self._fetch_required(read_shard_names(self.folder / index))
        if self._unreachable:
            raise self._failure("its weights", self._unreachable)

    def fetch_code(self, modules: Iterable[str]) -> None:
        """Fetch these modules, and the ones beside them that they import."""
        pending = list(dict.fromkeys(modules))
        for module in pending:
            for file in self._fetch([f"{module}.py"]):
                imports = _RELATIVE_IMPORT.findall((self.folder / file).read_text("utf-8"))
                pending += {source or name for source, name in imports} - set(pending)

    def _fetch_required(self, names: list[str]) -> None:
        if absent := set(names) - set(self._fetch(names)):
            cause = self._unreachable or FileNotFoundError("it is not there")
            raise self._failure(min(absent), cause)

    def _fetch(self, names: Iterable[str]) -> list[str]:
        """Download the named files, and return those that the repository has."""
        names = list(names)
        if not self._unreachable:
            with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
                list(pool.map(self._download, names))
        return [name for name in names if (self.folder / name).is_file()]

    def _download(self, name: str) -> None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            hf_hub_download(self._name, name, revision=self.folder.name)
        except RemoteEntryNotFoundError:
            pass
        except Exception as error:
            cause = error.__cause__ or error
            # Any other failure must not pass for a file that the model does not have.
            if getattr(getattr(cause, "response", None), "status_code", None) != 404:
                raise self._failure(name, cause) from None

    def _failure(self, what: str, cause: BaseException) -> EvalkitError:
        at = f" at revision {self._revision}" if self._revision else ""
        return EvalkitError(
            f"the model {self._name} is not a folder, and the Hub did not give {what}{at} "
            f"({summarize(cause)}): check the name, your login and the network"
        )
