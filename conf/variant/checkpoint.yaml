# Another checkpoint (quantized, pruned, distilled), by its folder or Hub id.
checkpoint:
  swap: evalkit.swaps.checkpoint:checkpoint
  path: null
  revision: null
