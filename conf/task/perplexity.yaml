# A causal model's perplexity on a text, with its KL divergence from the baseline.
name: perplexity
source: evalkit.tasks.perplexity:Perplexity
architectures: ["*ForCausalLM", "*LMHeadModel"]
metrics: [perplexity, kl, flips]
metric: perplexity
batch_size: 1
answer: stream
columns:
  text: [text, content, document, page, sentence]
  group: [group, doc, doc_id, document_id, title]

window: 1024
stride: null
separator: "\n\n"
workload: auto
prompt_tokens: 64
new_tokens: 32
