# Whisper and ViT: merges a share of the positions after each block. By default half go in all.
merge_tokens:
  swap: evalkit.swaps.merging:merge_tokens
  declares: {role: merge}
  share: null
  include: []
  exclude: []
