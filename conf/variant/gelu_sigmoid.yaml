# GELU as x * sigmoid(1.702 x).
gelu_sigmoid:
  swap: evalkit.swaps.activations:gelu_sigmoid
  declares: {role: activation}
  include: []
  exclude: []
