# Another checkpoint (quantized, pruned, distilled), by its folder or Hub id.
checkpoint:
  swap: checkpoint
  declares: {kind: checkpoint, text: [path, revision]}
  path: null
  revision: null
