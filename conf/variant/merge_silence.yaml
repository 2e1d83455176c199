# Whisper: keeps the clip and margin seconds more, then merges every stride positions into one.
merge_silence:
  swap: evalkit.swaps.whisper_padding:merge_silence
  declares: {role: padding, whole_model: true}
  stride: 8
  margin: 1.0
  include: []
  exclude: []
