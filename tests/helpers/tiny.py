"""Tiny random models of many architectures, and inputs for them."""

import tokenizers
import torch
import transformers as tf

_SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
_TEXT = _SMALL | {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = _TEXT | {"num_key_value_heads": 2, "initializer_range": 0.2}
_WINDOWED = _GROUPED | {"head_dim": 8, "sliding_window": 4}
_BART = {"vocab_size": 99, "d_model": 32, "encoder_layers": 4, "decoder_layers": 4} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("attention_heads", 4), ("ffn_dim", 48))
}
_AUDIO = _TEXT | {
    "conv_dim": (16, 16), "conv_stride": (4, 4), "conv_kernel": (8, 8),
    "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2,
}  # fmt: skip
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}

CAUSAL = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | {"head_dim": 8},
    "mistral": _WINDOWED,
    "gemma2": _WINDOWED,
    "gemma3_text": _WINDOWED | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "phi3": _GROUPED,
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "gpt2": _TEXT,
    "gpt_neox": _TEXT,
    "opt": _TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "bloom": {"vocab_size": 99, "hidden_size": 32, "n_layer": 4, "n_head": 4},
}
SEQ2SEQ = {
    "t5": {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 4, "num_heads": 4}
    | _IDS,
    "bart": _BART,
}
ENCODERS = {
    "bert": _TEXT,
    "roberta": _TEXT,
    "distilbert": {"vocab_size": 99, "dim": 32, "hidden_dim": 48, "n_layers": 4, "n_heads": 4},
}
CTC = {"wav2vec2": _AUDIO, "wavlm": _AUDIO}
WHISPER = {"whisper": _BART | _IDS | {"num_mel_bins": 8, "max_source_positions": 200}}

_LOADERS = [
    (CAUSAL, tf.AutoModelForCausalLM),
    (SEQ2SEQ, tf.AutoModelForSeq2SeqLM),
    (ENCODERS, tf.AutoModelForMaskedLM),
    (CTC, tf.AutoModelForCTC),
    (WHISPER, tf.AutoModelForSpeechSeq2Seq),
]
ARCHITECTURES = [name for table, _ in _LOADERS for name in table]


def build(name, **changes):
    torch.manual_seed(0)
    table, loader = next(entry for entry in _LOADERS if name in entry[0])
    config = tf.AutoConfig.for_model(name, **table[name] | changes)
    model = loader.from_config(config).eval().requires_grad_(False)
    for key, weight in model.named_parameters():
        if "norm" in key.lower():  # fresh norms have trivial weights, which would hide mistakes
            weight += 0.2 * torch.randn_like(weight)
    return model


def inputs(name):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(3, 99, (2, 11), generator=generator)
    if name in CTC:
        return {"input_values": torch.randn(2, 400, generator=generator)}
    if name in WHISPER:
        features = torch.randn(2, 8, 400, generator=generator)
        features[0, :, 90:], features[1, :, 150:] = -0.5, -0.7
        return {"input_features": features, "decoder_input_ids": tokens}
    mask = torch.ones_like(tokens)
    mask[0, -3:] = 0
    return {"input_ids": tokens, "attention_mask": mask} | (
        {"decoder_input_ids": tokens} if name in SEQ2SEQ else {}
    )


def save_trained(folder, sentences):
    """A small Llama with a tokenizer of its own, trained to a perplexity of 12 on these."""
    tokenizer = _learn_tokenizer(sentences)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "vocab_size": 400, "eos_token_id": 0}
    model = build("llama", **sizes, initializer_range=0.02).requires_grad_()
    tokens = torch.tensor(tokenizer("\n\n".join(sentences)).input_ids)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    windows = tokens.unfold(0, 24, 24)
    # What a fixed number of steps teaches differs widely with a CPU's rounding.
    for step in range(600):
        if step % 10 == 0 and model(windows, labels=windows).loss.exp() < 12:
            break
        batch = tokens.unfold(0, 24, 1)[torch.randint(len(tokens) - 24, (8,))]
        model(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    else:
        raise AssertionError("the Llama did not learn its sentences")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_classifier(folder, reviews):
    """Six blocks that get all of these right. The first alone can tell nothing."""
    tokenizer = _learn_tokenizer([review["text"] for review in reviews])
    tokenizer.pad_token, names = "<end>", {0: "negative", 1: "positive"}
    sizes = {"n_layers": 6, "vocab_size": 400, "dropout": 0, "attention_dropout": 0}
    config = build("distilbert", **sizes, id2label=names, seq_classif_dropout=0.0).config
    model = tf.DistilBertForSequenceClassification(config)
    model.distilbert.transformer.layer[0].attention.out_lin.weight.requires_grad_(False).zero_()
    batch = tokenizer([review["text"] for review in reviews], padding=True, return_tensors="pt")
    labels = torch.tensor([review["label"] == "positive" for review in reviews]).long()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(300):
        output = model(**batch, labels=labels)
        # A low mean loss could still hide a wrong review.
        if output.loss < 0.1 and output.logits.softmax(-1).gather(1, labels[:, None]).min() > 0.75:
            break
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    else:
        raise AssertionError("the classifier did not learn its reviews")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _learn_tokenizer(sentences):
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(sentences, 400, special_tokens=["<end>"], show_progress=False)
    whole = tokenizers.Tokenizer.from_str(learner.to_str())
    return tf.PreTrainedTokenizerFast(tokenizer_object=whole, eos_token="<end>")
