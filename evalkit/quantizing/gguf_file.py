"""Reads the baseline's GGUF file, and writes its metadata again with other tensors."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np
from safetensors import SafetensorError, safe_open

from evalkit.errors import EvalkitError
from evalkit.files import files_in
from evalkit.store.calibrations import GGUF_KEY

_TYPE, _VERSION = gguf.Keys.General.FILE_TYPE, gguf.Keys.General.QUANTIZATION_VERSION
# The writer adds the first two kinds by itself, and a split file becomes one.
_NOT_COPIED = ("GGUF.", gguf.Keys.General.ARCHITECTURE, "split.", GGUF_KEY, _TYPE, _VERSION)
# Room for those last three keys, should the baseline lack them.
_ADDED_BYTES = 192


class GgufFile:
    def __init__(self, path: Path, sample_hashes: Sequence[str] = ()) -> None:
        """Open the file. Those that it writes say that they were calibrated on these samples."""
        self._calibrated_on = " ".join(sample_hashes)
        self.path, self._readers = path, [*map(gguf.GGUFReader, files_in(path))]
        self.tensors = {tensor.name: tensor for part in self._readers for tensor in part.tensors}

    @property
    def header_bytes(self) -> int:
        added = _ADDED_BYTES + len(self._calibrated_on)
        return sum(int(part.data_offset) for part in self._readers) + added

    def padded(self, size: int) -> int:
        """Return the room that a tensor of that size takes in the file."""
        return int(size) + -int(size) % int(self._readers[0].alignment)

    def write(self, path: Path, types: dict[str, str], folder: Path) -> None:
        """Write a file in which tensors have these types, as `folder` holds them rounded."""
        fields = self._readers[0].fields
        writer = gguf.GGUFWriter(path, fields[gguf.Keys.General.ARCHITECTURE].contents())
        writer.data_alignment = int(self._readers[0].alignment)
        writer.add_string(GGUF_KEY, self._calibrated_on)
        for name, field in fields.items():
            if not name.startswith(_NOT_COPIED):
                writer.add_key_value(name, _value_of(field), field.types[0], field.types[-1])
        weights = Counter[str]()
        for name, tensor in self.tensors.items():
            kind = gguf.GGMLQuantizationType[types.get(name, tensor.tensor_type.name)]
            shape = gguf.quant_shape_to_byte_shape([*map(int, tensor.shape[::-1])], kind)
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
            weights[kind.name] += int(tensor.n_elements)
        writer.add_file_type(_file_type(max(weights, key=weights.__getitem__)))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in self.tensors.items():
            is_kept = types.get(name, tensor.tensor_type.name) == tensor.tensor_type.name
            writer.write_tensor_data(tensor.data if is_kept else _read(folder, name, types[name]))
        writer.close()


def rounded_path(folder: Path, tensor: str) -> Path:
    """Return the file that holds a tensor's blocks in every type, each under its name."""
    return folder / f"{tensor}.safetensors"


def _read(folder: Path, tensor: str, kind: str) -> np.ndarray:
    try:
        with safe_open(path := rounded_path(folder, tensor), "np") as file:
            return file.get_tensor(kind)
    except (SafetensorError, OSError):
        raise EvalkitError(f"{path} is missing or damaged: remove {folder.parent}") from None


def _value_of(field: gguf.ReaderField) -> object:
    """Return a key's value, with text as its bytes: a token need not be valid UTF-8."""
    if field.types[-1] != gguf.GGUFValueType.STRING:
        return field.contents()
    texts = [bytes(field.parts[index]) for index in field.data]
    return texts if len(field.types) > 1 else texts[0]


def _file_type(commonest: str) -> gguf.LlamaFileType:
    names = f"MOSTLY_{commonest}", f"MOSTLY_{commonest}_S", "ALL_F32"
    return next(gguf.LlamaFileType[n] for n in names if n in gguf.LlamaFileType.__members__)
