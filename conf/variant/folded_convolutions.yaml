# An image model's convolutions, channels last and with their batch norms folded in. Part of lossless.
folded_convolutions:
  swap: evalkit.swaps.image_convolutions:folded_convolutions
  declares: {role: lossless, goes_last: true, bytes_per_weight: 4}
