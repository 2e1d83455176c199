# Whisper on a CPU: launches the kernels of a step of decoding together. Part of lossless.
fused_steps:
  swap: evalkit.swaps.whisper_steps:fused_steps
  declares: {role: lossless, goes_last: true}
