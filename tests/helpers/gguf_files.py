"""Writes a small Llama's folder as a GGUF file, as llama.cpp's converter would."""

import json
from pathlib import Path

import gguf
import transformers


def write_gguf(folder, path, kind="F32", edit=lambda writer: None, **stored):
    """`stored` replaces the file's `tokens`, `template`, `eos` or `pre`. `edit` may add more."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    tokenizer, config = transformers.AutoTokenizer.from_pretrained(folder), model.config
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    tokens += [f"[PAD{number}]" for number in range(len(tokens), config.vocab_size)]
    usual = {"tokens": tokens, "template": tokenizer.chat_template, "pre": "gpt-2"}
    stored = usual | {"eos": tokenizer.eos_token_id} | stored
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(stored["pre"])
    writer.add_token_list(stored["tokens"])
    special = tokenizer.all_special_tokens
    writer.add_token_types([3 if token in special else 1 for token in stored["tokens"]])
    merges = json.loads(Path(folder, "tokenizer.json").read_bytes())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(stored["eos"])
    writer.add_add_bos_token(False)
    if stored["template"]:
        writer.add_chat_template(stored["template"])
    edit(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring channels
            halves = weight.view(-1, 2, config.head_dim // 2, weight.shape[1])
            weight = halves.transpose(1, 2).reshape(weight.shape)
        dtype = gguf.GGMLQuantizationType[kind if weight.ndim > 1 else "F32"]
        data = gguf.quantize(weight.numpy(), dtype)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)
