# How far a variant drifts on your own conversations, with no labels.
name: chat
source: evalkit.tasks.chat:Chat
architectures: ["*ForCausalLM", "*LMHeadModel"]
metrics: [kl, flips, perplexity]
metric: kl
batch_size: 1
columns:
  input: [messages, conversations, conversation, chat, instruction+input, input, prompt,
    question, instruction, chosen, body.messages]
  target: [response, answer, completion, output, target, chosen]
  tools: [tools, functions]
  system: [system, system_prompt]
  id: [id, idx, uid]
  group: [group, user, user_id]

# The model's whole context, unless set.
max_length: null
system: null
chat_options: {}
workload: auto
prompt_tokens: 64
new_tokens: 32
