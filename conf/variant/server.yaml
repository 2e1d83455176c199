# An OpenAI-compatible server that you have started, such as llama.cpp's, vLLM or SGLang.
server:
  swap: evalkit.runtimes.server:Server
  declares:
    kind: runtime
    decodes: true
    draws_noise: true
    remote: true
    brings_weights: true
    files: [path]
    text: [name]
  url: null
  name: null
  path: null
  timeout: 120
