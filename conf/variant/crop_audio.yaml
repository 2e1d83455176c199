# Whisper: cuts the padding off, margin seconds past the clip.
crop_audio:
  swap: evalkit.swaps.whisper_padding:crop_audio
  declares: {role: padding, whole_model: true}
  margin: 5.0
  include: []
  exclude: []
