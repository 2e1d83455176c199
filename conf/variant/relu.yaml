# ReLU in place of GELU or SiLU.
relu:
  swap: evalkit.swaps.activations:relu
  declares: {role: activation}
  include: []
  exclude: []
