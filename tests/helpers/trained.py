"""A tiny model for every task, trained for seconds on made-up data. Nothing is downloaded.

Each of TASKS writes its model and data in a folder, and returns the keys of a job. All may be given
the same folder: a model that is already there is not trained again.
"""

import itertools
import json
import random
from functools import partial

import numpy as np
import PIL.Image
import soundfile
import tiny
import tokenizers
import torch
import transformers as tf
from support import reviews, write_rows

SAMPLES, IGNORED = 96, -100
CUES = ["alfa", "bravo", "charlie", "delta", "echo", "foxtrot", "golf", "hotel"]
FILLERS = ["india", "juliett", "kilo", "lima", "mike", "oscar", "papa", "quebec", "romeo", "tango"]
WORDS = CUES + FILLERS
# Whisper needs its special tokens last, with the end token first among them. <plain> is
# its token for no timestamps, and the CTC model's for the gap between words.
SPECIAL = {"eos_token": "<end>", "bos_token": "<start>", "pad_token": "<pad>", "unk_token": "<unk>"}
VOCAB = {t: i for i, t in enumerate([*WORDS, "Question:", "Answer:", *SPECIAL.values(), "<plain>"])}
END, START, PAD = VOCAB["<end>"], VOCAB["<start>"], VOCAB["<pad>"]
IDS = {"vocab_size": len(VOCAB), "eos_token_id": END, "bos_token_id": START, "pad_token_id": PAD}
STACK = IDS | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
STACK |= {"initializer_range": 0.06}
TWO_STACKS = IDS | {
    "d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128, "decoder_start_token_id": START, "init_std": 0.1,
}  # fmt: skip
# A spoken word is a tone and then a gap, counted in frames of the CTC model.
RATE, FRAME, TONE, GAP = 16000, 320, 8, 4


def train(model, inputs, labels, judged=True, logits=lambda output: output.logits):
    """Until nearly every row's judged labels win by more than half precision could undo."""
    model.eval().requires_grad_()  # dropout would only slow it down
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, betas=(0.9, 0.95), fused=True)
    judged = (labels != IGNORED) & judged
    for _ in range(200):
        right = 0
        for rows in torch.randperm(len(labels)).split(16):
            scores = logits(model(**{name: value[rows] for name, value in inputs.items()}))
            losses = torch.nn.functional.cross_entropy(scores.mT, labels[rows], reduction="none")
            right += int(((losses * judged[rows]).amax(dim=1) < 0.5).sum())
            (losses.mean() + losses[judged[rows]].mean()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
        if right >= 0.98 * len(labels):
            return model
    raise AssertionError(f"{type(model).__name__} learnt only {right} of {len(labels)} rows")


def word_tokenizer(**template):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(VOCAB, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template["special_tokens"] = [("<start>", START), ("<end>", END)]
    words.post_processor = tokenizers.processors.TemplateProcessing(**template)
    return tf.PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL)


def padded(rows, value=IGNORED):
    return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], True, value)


def ended(text):
    return [*map(VOCAB.get, text.split()), END]


def recitals():
    """Prompts and answers. The cue picks a run of words; the prompt's last and first follow."""
    draw = random.Random(0)
    for row in range(SAMPLES):
        cue = row % len(CUES)
        prompt = [CUES[cue], *draw.sample(FILLERS, 2 + row // 12)]
        yield " ".join(prompt), " ".join([*WORDS[cue : 2 * cue + 5], prompt[-1], CUES[cue]])


def spoken():
    """No word comes twice and the tones rise, since to learn an order would take much longer."""
    sets = [words for size in range(2, 7) for words in itertools.combinations(CUES[:7], size)]
    return random.Random(0).sample(sets, SAMPLES)


def sound(words):
    times = np.arange((TONE + GAP) * FRAME)
    swell = 0.3 * np.sin(np.pi * times / (TONE * FRAME)).clip(0) ** 0.5
    tones = [swell * np.sin(2 * np.pi * 400 * (1 + CUES.index(w)) * times / RATE) for w in words]
    clip = np.concatenate(tones)
    # The hiss drowns the rounding of a WAV file, and tells the gaps from Whisper's padding.
    return (clip + np.random.default_rng(0).normal(0, 0.003, len(clip))).astype("float32")


RECITALS, SPOKEN = list(recitals()), spoken()
STORIES = [f"Question: {prompt} Answer: {answer}" for prompt, answer in RECITALS]


def passages():
    """Questions, contexts and answers: a context's one cue, with the word after it."""
    for row, (prompt, _) in enumerate(RECITALS):
        answer = " ".join(prompt.split()[:2])
        yield answer.split()[0], " ".join([*FILLERS[: row % 7], prompt]), answer


def llama(folder):
    # The stories that follow fill each row, so that it can also read them all as one stream.
    story_tokens = padded(map(ended, STORIES))
    tokens = padded(ended(" <end> ".join((STORIES * 2)[i : i + 3])) for i in range(SAMPLES))
    tokens = tokens[:, : story_tokens.shape[1]]
    answers = ((story_tokens == VOCAB["Answer:"]).cumsum(dim=1)[:, :-1] > 0) & (
        story_tokens[:, 1:] != IGNORED
    )
    model = tiny.build("llama", **STACK)
    return train(model, {"input_ids": tokens[:, :-1]}, tokens[:, 1:], answers), word_tokenizer()


def bart(folder):
    model = tiny.build("bart", **TWO_STACKS, forced_eos_token_id=END)
    tokenizer = word_tokenizer(single="<start> $A <end>")
    labels = padded(ended(answer) for _, answer in RECITALS)
    inputs = tokenizer([prompt for prompt, _ in RECITALS], padding=True, return_tensors="pt")
    inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels)
    return train(model, inputs, labels), tokenizer


def classifier(folder):
    # Not tiny.save_classifier, whose heads are narrower than the 16 that Triton's dot needs.
    tokenizer = tiny._learn_tokenizer(texts := [review["text"] for review in reviews()])
    tokenizer.pad_token = "<end>"
    vocabulary = {"vocab_size": len(tokenizer), "pad_token_id": 0}
    config = tiny.build(
        "bert", **STACK | vocabulary, id2label={0: "negative", 1: "positive"}
    ).config
    model = tf.BertForSequenceClassification(config)
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    labels = torch.tensor([[config.id2label[1] == r["label"]] for r in reviews()]).long()
    return train(model, inputs, labels, logits=lambda output: output.logits[:, None]), tokenizer


def reader(folder):
    model = tf.BertForQuestionAnswering(tiny.build("bert", **STACK).config)
    tokenizer = word_tokenizer(pair="<start> $A <end> $B <end>")
    questions, contexts, _ = zip(*passages(), strict=True)
    inputs = tokenizer(questions, contexts, padding=True, return_tensors="pt")
    starts = (inputs.input_ids[:, 3:] < len(CUES)).long().argmax(dim=1, keepdim=True) + 3
    labels = torch.cat([starts, starts + 1], dim=1)
    return train(model, inputs, labels, logits=lambda output: torch.stack(output[:2], 1)), tokenizer


def whisper(folder):
    sizes = {"num_mel_bins": 24, "max_source_positions": 100, "max_target_positions": 32}
    model = tiny.build("whisper", **TWO_STACKS | sizes, begin_suppress_tokens=None)
    model.generation_config = tf.GenerationConfig(
        decoder_start_token_id=START, bos_token_id=START, eos_token_id=END, pad_token_id=END,
        is_multilingual=False, no_timestamps_token_id=VOCAB["<plain>"], max_length=32,
        suppress_tokens=[VOCAB["Question:"], VOCAB["Answer:"], START], begin_suppress_tokens=[END],
    )  # fmt: skip
    extractor = tf.WhisperFeatureExtractor(sizes["num_mel_bins"], chunk_length=2)
    inputs = extractor(list(map(sound, SPOKEN)), sampling_rate=RATE, return_tensors="pt")
    rows = [ended(" ".join(["<start>", "<plain>", *words])) for words in SPOKEN]
    inputs["decoder_input_ids"] = padded(rows, END)[:, :-1]
    return train(model, inputs, padded(rows)[:, 1:]), word_tokenizer(), extractor


def wav2vec2(folder):
    # With layer norms and a mask, clips may share a padded batch.
    stem = {"conv_dim": (32, 32), "conv_kernel": (80, 4), "conv_stride": (80, 4)}
    model = tiny.build("wav2vec2", **STACK | stem, feat_extract_norm="layer", mask_time_prob=0.0)
    extractor = tf.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    options = {"sampling_rate": RATE, "padding": True, "return_tensors": "pt"}
    inputs = extractor(list(map(sound, SPOKEN)), **options)
    # Each frame is labelled: the CTC loss would first spend long on saying nothing.
    gap = [VOCAB["<plain>"]] * GAP
    frames = [[t for word in words for t in [VOCAB[word]] * TONE + gap] for words in SPOKEN]
    (vocab := folder / "ctc_vocab.json").write_text(json.dumps(VOCAB))
    tokenizer = tf.Wav2Vec2CTCTokenizer(str(vocab), word_delimiter_token="<plain>", **SPECIAL)
    return train(model, inputs, padded(frames)), tokenizer, extractor


def picture(row):
    """Noise, in the tint of its class."""
    tint = [140 * (row % len(CUES) >> bit & 1) for bit in range(3)]
    pixels = np.random.default_rng(row).integers(0, 100, (24 + row % 5, 32, 3)) + tint
    return PIL.Image.fromarray(pixels.astype("uint8"))


def resnet(folder):
    sizes = {"embedding_size": 16, "hidden_sizes": [64, 128], "depths": [1, 1]}
    torch.manual_seed(0)
    model = tf.ResNetForImageClassification(
        tf.ResNetConfig(**sizes, id2label=dict(enumerate(CUES)))
    )
    processor = tf.ViTImageProcessorPil(size={"height": 32, "width": 32})
    inputs = processor([*map(picture, range(SAMPLES))], return_tensors="pt")
    model.train()(**inputs)  # so that its batch norms have statistics to fold
    labels = torch.arange(SAMPLES)[:, None] % len(CUES)
    return train(model, inputs, labels, logits=lambda output: output.logits[:, None]), processor


def tag(word):
    return {"alfa": "B-PER", "bravo": "I-PER", "golf": "B-LOC", "kilo": "B-LOC"}.get(word, "O")


def tagger(folder):
    tags, tokenizer = ["O", "B-PER", "I-PER", "B-LOC"], word_tokenizer(single="<start> $A <end>")
    config = tiny.build("bert", **STACK, id2label=dict(enumerate(tags))).config
    inputs = tokenizer(STORIES, padding=True, return_tensors="pt")
    labels = torch.tensor([tags.index(tag(word)) for word in VOCAB])[inputs.input_ids]
    return train(tf.BertForTokenClassification(config), inputs, labels), tokenizer


def embedder(folder):
    """Even with random weights, texts that share words lie near each other."""
    (pooling := folder / "embedder" / "1_Pooling").mkdir(parents=True)
    (pooling / "config.json").write_text('{"pooling_mode": "mean", "embedding_dimension": 64}')
    model = tf.BertModel(tiny.build("bert", **STACK | {"initializer_range": 0.12}).config)
    for table in (model.embeddings.position_embeddings, model.embeddings.token_type_embeddings):
        table.weight.data *= 0.1
    return model, word_tokenizer()


def pictures(folder):
    for row in range(SAMPLES):
        picture(row).save(folder / f"picture{row}.png")
        yield {"image": f"picture{row}.png", "label": CUES[row % len(CUES)]}


def tagged(folder):
    return [{"tokens": story.split(), "tags": [*map(tag, story.split())]} for story in STORIES]


def pairs(folder):
    for row in range(2 * SAMPLES):
        words, shared = random.Random(row).sample(WORDS, 12), row % 7
        texts = " ".join(words[:6]), " ".join(words[6 - shared :][:6])
        yield {"sentence1": texts[0], "sentence2": texts[1], "score": shared}


def retrieval(folder):
    """A query is five of its document's six words."""
    (beir := folder.absolute() / "beir").joinpath("qrels").mkdir(parents=True, exist_ok=True)
    texts = [random.Random(row).sample(WORDS, 6) for row in range(SAMPLES)]
    for name, size in (("corpus", 6), ("queries", 5)):
        rows = ({"_id": f"{name[0]}{n}", "text": " ".join(t[:size])} for n, t in enumerate(texts))
        write_rows(beir / f"{name}.jsonl", rows)
    judged = "".join(f"q{row}\tc{row}\t1\n" for row in range(SAMPLES))
    (beir / "qrels" / "test.tsv").write_text(f"query-id\tcorpus-id\tscore\n{judged}")
    model = TASKS["similarity"](folder)[-2]
    return ["task=retrieval", "budget=15pp", model, f"data={beir}"]


def clips(folder):
    for row, words in enumerate(SPOKEN):
        soundfile.write(folder / f"clip{row}.wav", sound(words), RATE)
        yield {"audio": f"clip{row}.wav", "text": " ".join(words)}


def choices(folder):
    for row, (prompt, _) in enumerate(RECITALS):
        first = row - (label := row % 3)  # neighbouring rows have other cues
        options = [answer for _, answer in RECITALS[first : first + 3]]
        yield {"question": prompt, "choices": options, "label": label}


def stories(folder, end=""):
    return [{"text": story + end} for story in STORIES]


def prompts(folder, form="{}"):
    return [{"input": form.format(prompt), "reference": answer} for prompt, answer in RECITALS]


def questions(folder):
    return [dict(zip(["question", "context", "answer"], row, strict=True)) for row in passages()]


def job(name, build, rows, keys, folder):
    if not (model := folder.absolute() / build.__name__).exists():
        for part in build(folder):
            part.save_pretrained(model)
    data = write_rows(folder / f"{name}.jsonl", rows(folder))
    return [*keys.split(), f"model={model}", f"data={data}"]


GENERATE = "task=generate metric=exact_match max_new_tokens=24 budget=15pp"
TASKS = {
    name: partial(job, name, *parts)
    for name, parts in {
        "perplexity": (
            llama,
            partial(stories, end=" <end>"),
            "task=perplexity window=24 budget=10%",
        ),
        "choice": (llama, choices, "task=choice budget=15pp"),
        "last_word": (llama, stories, "task=last_word budget=15pp"),
        "generate": (llama, partial(prompts, form="Question: {} Answer:"), GENERATE),
        "seq2seq": (bart, prompts, GENERATE),
        "classify": (classifier, lambda folder: reviews(), "task=classify budget=15pp"),
        "qa": (reader, questions, "task=qa budget=15pp"),
        "whisper": (whisper, clips, "task=asr budget=15pp"),
        "ctc": (wav2vec2, clips, "task=asr budget=15pp"),
        "image": (resnet, pictures, "task=image budget=15pp"),
        "tagging": (tagger, tagged, "task=tagging budget=15pp"),
        "similarity": (embedder, pairs, "task=similarity budget=20pp"),
    }.items()
} | {"retrieval": retrieval}
