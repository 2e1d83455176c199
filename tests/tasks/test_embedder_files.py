"""Embedders as sentence-transformers saves them: its vectors, or a refusal that names the cause."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from support import SENTENCES, value_of

from evalkit import EvalkitError
from evalkit.runtimes.torch_model import TorchRuntime
from evalkit.tasks.similarity import Similarity
from evalkit.tasks.task import Setting

FLAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}the end"
STRUCTURED = "{% for m in messages %}{{ m.role }} {{ m.content[0].text }} and{% endfor %}"
WITH_ROLE = "{{ task }} {{ topic }} " + FLAT + "{% if add_generation_prompt %} is{% endif %}"
PROMPTS = {"prompts": {"query": "Find: ", "document": "Keep: "}}
TEXTS = ["a", *SENTENCES[:3]]


def save(source, template=None, options=None, normalize=False, **settings):
    transformers.AutoModel.from_pretrained(source).save_pretrained("base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, chat_template=template)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained("base")
    first = Transformer("base", **options or {})
    modules = [first, Pooling(first.get_embedding_dimension(), "mean", include_prompt=False)]
    modules += [Normalize()] if normalize else []
    SentenceTransformer(modules=modules, **settings).save("saved", create_model_card=False)


def open_task():
    setting = Setting("saved", "spearman", torch.device("cpu"), torch.float32)
    return Similarity(setting, "auto", "auto")


@pytest.mark.parametrize(
    "saved",
    [
        {"template": FLAT},
        {"template": STRUCTURED, **PROMPTS},
        {"template": FLAT, "options": {"query_length": 20, "document_length": 30}, **PROMPTS},
        {
            "template": WITH_ROLE,
            "options": {
                "processing_kwargs": {
                    "chat_template": {"add_generation_prompt": True, "topic": "law"}
                }
            },
        },
        {"options": {"query_length": 8, "document_length": 12}, **PROMPTS},
        {"options": {"query_length": 8, "processing_kwargs": {"text": {"max_length": 5}}}},
        {"normalize": True, "truncate_dim": 8, "similarity_fn_name": "dot"},
        {"prompts": {"other": "Sort: "}, "default_prompt_name": "other"},
    ],
)
def test_queries_documents_and_plain_texts_get_the_librarys_vectors(small_model, saved):
    save(value_of(small_model, "model"), **{"similarity_fn_name": "dot"} | saved)
    library, task = SentenceTransformer("saved"), open_task()
    runtime = TorchRuntime(transformers.AutoModel.from_pretrained("saved"))
    ways = {(): library.encode, ("query",): library.encode_query}
    for names, encode in (ways | {("document",): library.encode_document}).items():
        with torch.inference_mode():
            ours = task.embed(runtime, task.tokenize(TEXTS, task.find_prompt("auto", *names)))
        torch.testing.assert_close(ours, encode(TEXTS, convert_to_tensor=True), atol=1e-4, rtol=0)


TRANSFORMER = "sentence_bert_config.json"


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        (TRANSFORMER, {"invented_later": 1}, "invented_later to 1"),
        (TRANSFORMER, {"query_expansion": {"length": 32}}, "query_expansion.length"),
        (TRANSFORMER, {"config_args": {"is_causal": False}}, "config_args.is_causal to false"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "transformer_task"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_spec"),
        (TRANSFORMER, {"processing_kwargs": {"chat_template": {"max_length": 4}}}, "max_length"),
        (TRANSFORMER, {"modality_config": {"text": {"method": "get_text_features"}}}, "method"),
        ("1_Pooling/config.json", {"invented_later": True}, "invented_later"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type"),
        ("config_sentence_transformers.json", {"similarity_fn_name": "manhattan"}, "manhattan"),
        ("modules.json", [{"type": "custom_st.Transformer", "path": ""}], "custom_st.Transformer"),
        ("modules.json", [{"type": "sentence_transformers.Pooling", "path": "1"}], "a Pooling"),
    ],
)
def test_what_evalkit_does_not_follow_is_refused_by_name(small_model, file, change, named):
    save(value_of(small_model, "model"), normalize=True)
    old = json.loads((path := Path("saved", file)).read_text())
    path.write_text(json.dumps(old | change if isinstance(old, dict) else change + old[1:]))
    with pytest.raises(EvalkitError, match=named):
        open_task()
