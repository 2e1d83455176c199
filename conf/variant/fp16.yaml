# The model in float16; with include or exclude, just those linear layers and convolutions.
fp16:
  swap: evalkit.swaps.half:float16
  declares: {role: precision, whole_model: true, bytes_per_weight: 2}
  include: []
  exclude: []
