# GELU by its tanh approximation.
gelu_tanh:
  swap: evalkit.swaps.activations:gelu_tanh
  declares: {role: activation}
  include: []
  exclude: []
