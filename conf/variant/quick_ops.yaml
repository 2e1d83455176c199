# RMSNorm and rotary as one kernel each, and on a CPU also attention and GELU. Part of lossless.
quick_ops:
  swap: evalkit.swaps.quick_ops:quick_ops
  declares: {role: lossless, goes_last: true}
