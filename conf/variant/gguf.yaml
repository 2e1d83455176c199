# A GGUF file, run by llama.cpp. Give its path or a glob as the variant: variant='quants/*.gguf'.
gguf:
  swap: evalkit.runtimes.gguf:Gguf
  declares:
    kind: runtime
    decodes: true
    brings_weights: true
    bytes_per_weight: 2
    files: [path]
    packages: [llama-cpp-python]
  path: null
  cache_type_k: f16
  cache_type_v: f16
  flash_attention: auto
  gpu_layers: null
