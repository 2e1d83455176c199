# Linear layers with 4-bit or 8-bit weights, rounded with error feedback on your own samples.
gptq:
  swap: evalkit.swaps.gptq:gptq
  declares:
    role: linear
    bytes_per_weight: 1
    files: [weights]
    calibration: {save: "evalkit.swaps.gptq:save_rounded", file: weights}
  bits: 4
  group: 64
  packed: true
  embeddings: false
  calibration: 64
  weights: null
  include: []
  exclude: []
