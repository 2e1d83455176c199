# Linear layers with packed 4-bit weights, scaled in groups, and float activations.
int4:
  swap: evalkit.swaps.quantized:int4
  declares: {role: linear, bytes_per_weight: 0.65}
  group: 64
  packed: true
  embeddings: false
  include: []
  exclude: []
