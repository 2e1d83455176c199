# KL, perplexity in decoding, ARC-Easy and HellaSwag.
speed: decode
checks:
  kl: {task: wikitext, metric: kl, window: 512, budget: 0.05nats}
  decode:
    task: wikitext
    data: hf:Salesforce/wikitext/wikitext-2-raw-v1:validation
    workload: decode
    window: 128
    limit: 128
    budget: 5%
  arc: {task: "lm_eval:arc_easy", budget: 2pp}
  hellaswag: {task: "lm_eval:hellaswag", metric: acc_norm, limit: 3000, budget: 2pp}
