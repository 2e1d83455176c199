# On a CPU: the output head in int8, and exactly for logits within margin of the best.
shortlist:
  swap: evalkit.swaps.quantized:shortlist
  declares:
    role: linear
    bytes_per_weight: 1
    files: [peaks]
    calibration:
      save: evalkit.swaps.smoothing:save_peaks
      file: peaks
      switch: smoothing
      reads_options: false
  margin: 5.0
  smoothing: null
  calibration: 16
  peaks: null
  include: []
  exclude: []
