# Linear layers as integer matmuls: weights scaled per channel, activations per token.
int8:
  swap: evalkit.swaps.quantized:int8
  smoothing: null
  calibration: 16
  peaks: null
  include: []
  exclude: []
