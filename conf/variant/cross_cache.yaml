# Whisper on a CPU: the keys and values of cross-attention in 8 bits. It pays with lossless.
cross_cache:
  swap: evalkit.swaps.cross_cache:cross_cache
  declares: {role: cross_cache}
  include: []
  exclude: []
