# Any task or group of lm-evaluation-harness, as in task=lm_eval:gsm8k.
name: lm_eval
source: evalkit.tasks.harness:harness_task
architectures: ["*ForCausalLM", "*LMHeadModel"]
metric: auto

include_path: null
allow_code: null
shots: null
chat: false
system: null
chat_options: {}
think_end_token: auto
filter: null
max_length: null
max_new_tokens: null
temperature: null
top_p: null
top_k: null
min_p: null
repeats: null
share_prefix: true
