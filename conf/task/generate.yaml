# Translation, summaries or answers, from a seq2seq or causal model.
name: generate
source: evalkit.tasks.generate:Generate
architectures: ["*ForCausalLM", "*LMHeadModel", "*ForConditionalGeneration", "*MTModel"]
metrics: [bleu, chrf, exact_match, f1, valid_json, tool_calls]
metric: bleu
answer: texts
columns:
  input: [instruction+input, input, prompt, source, src, messages, conversations, conversation,
    question, instruction, article, document, text, chosen, body.messages]
  reference: [reference, references, target, tgt, output, answer, response, summary, highlights,
    completion, chosen]
  tools: [tools, functions]
  system: [system, system_prompt]
  id: [id, idx, uid]
  group: [group, doc, doc_id, document_id, title]

prompt: "{input}"
chat: auto
system: null
chat_options: {}
stop: auto
think_end_token: auto
max_new_tokens: 256
beams: 1
temperature: null
top_p: null
top_k: null
min_p: null
repeats: null
schema: null
normalizer: none
