# Linear layers with int8 weights, scaled per channel, and float activations.
int8_weights:
  swap: evalkit.swaps.quantized:int8_weights
  declares: {role: linear, bytes_per_weight: 1}
  packed: true
  embeddings: false
  include: []
  exclude: []
