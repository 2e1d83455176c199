# On a GPU: linear layers as 8-bit float matmuls, scaled per channel and per token.
fp8:
  swap: evalkit.swaps.quantized:fp8
  include: []
  exclude: []
