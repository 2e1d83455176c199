# The model in bfloat16; with include or exclude, just those linear layers and convolutions.
bf16:
  swap: evalkit.swaps.half:bfloat16
  declares: {role: precision, whole_model: true, bytes_per_weight: 2}
  include: []
  exclude: []
