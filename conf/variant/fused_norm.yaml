# LayerNorm and RMSNorm, each as one kernel.
fused_norm:
  swap: evalkit.swaps.norms:fused_norm
  declares: {role: norm}
  include: []
  exclude: []
