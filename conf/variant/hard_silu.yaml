# SiLU as x * clamp(x / 6 + 1 / 2, 0, 1).
hard_silu:
  swap: evalkit.swaps.activations:hard_silu
  declares: {role: activation}
  include: []
  exclude: []
