# Linear layers rounded to fp8, mxfp4, nvfp4 or int4 and run in floats: accuracy, and no speed.
simulate:
  swap: evalkit.swaps.simulated:simulate
  declares: {role: linear, simulates: true, bytes_per_weight: 4, packages: [torchao]}
  format: fp8
  activations: false
  embeddings: false
  include: []
  exclude: []
