# Does a causal model predict each text's last word, as in LAMBADA?
name: last_word
source: evalkit.tasks.likelihood:LastWord
architectures: ["*ForCausalLM", "*LMHeadModel"]
metrics: [accuracy, flips]
metric: accuracy
columns:
  text: [context, text, passage, sentence]
  target: [target, last_word, answer, reference]
  id: [id, idx, uid]
  group: [group, doc, doc_id]
