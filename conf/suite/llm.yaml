# KL, perplexity on short and long contexts, ARC, HellaSwag, MMLU, GSM8K and IFEval.
speed: decode
recovery: 98%
checks:
  kl: {task: wikitext, metric: kl, window: 512, budget: 0.05nats}
  perplexity: {task: wikitext, budget: 3%}
  long_context: {task: wikitext, window: 4096, budget: 3%}
  decode:
    task: wikitext
    data: hf:Salesforce/wikitext/wikitext-2-raw-v1:validation
    workload: decode
    window: 128
    limit: 256
    budget: 5%
  arc: {task: "lm_eval:arc_challenge", metric: acc_norm, budget: 3pp}
  hellaswag: {task: "lm_eval:hellaswag", metric: acc_norm, budget: 2pp}
  mmlu: {task: "lm_eval:mmlu", shots: 5, budget: 2pp}
  gsm8k: {task: "lm_eval:gsm8k", shots: 5, filter: flexible-extract, budget: 4pp}
  ifeval: {task: "lm_eval:ifeval", chat: auto, budget: 6pp}
