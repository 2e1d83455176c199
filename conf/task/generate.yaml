# Translation, summaries or answers, from a seq2seq or causal model.
name: generate
source: evalkit.tasks.generate:Generate
architectures: ["*ForCausalLM", "*LMHeadModel", "*ForConditionalGeneration", "*MTModel"]
metrics: [bleu, chrf, exact_match, f1]
metric: bleu
answer: texts
columns:
  input: [input, prompt, source, src, messages, question, instruction, article, document, text]
  reference: [reference, references, target, tgt, output, answer, response, summary, highlights]
  id: [id, idx, uid]
  group: [group, doc, doc_id, document_id, title]

prompt: "{input}"
chat: auto
system: null
chat_options: {}
stop: auto
max_new_tokens: 256
beams: 1
normalizer: none
