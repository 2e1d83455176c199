# On a GPU: linear layers as 8-bit float matmuls, scaled per channel and per token.
fp8:
  swap: evalkit.swaps.quantized:fp8
  declares: {role: linear, bytes_per_weight: 1}
  include: []
  exclude: []
