# Linear layers as integer matmuls: weights scaled per channel, activations per token.
int8:
  swap: evalkit.swaps.quantized:int8
  declares:
    role: linear
    bytes_per_weight: 1
    files: [peaks]
    calibration:
      save: evalkit.swaps.smoothing:save_peaks
      file: peaks
      switch: smoothing
      reads_options: false
  smoothing: null
  calibration: 16
  peaks: null
  include: []
  exclude: []
