# A decoder's key-value cache, stored in 8 or 4 bits.
kv_cache:
  swap: evalkit.swaps.kv_cache:kv_cache
  declares: {role: cache, whole_model: true}
  bits: 8
  group: 32
