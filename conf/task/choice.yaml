# Multiple choice, by a causal model's log-likelihood of each answer.
name: choice
source: evalkit.tasks.likelihood:Choice
architectures: ["*ForCausalLM", "*LMHeadModel"]
metrics: [accuracy, flips]
metric: accuracy
answer: choice
columns:
  question: [question, goal, prompt, query, ctx, context, text]
  choices: [choices, options, endings, answers]
  reference: [label, answer, answerkey, answer_key, gold, target, reference]
  id: [id, idx, uid]
  group: [group, doc, doc_id]

prompt: "Question: {question}\nAnswer:"
per_character: false
share_prefix: true
