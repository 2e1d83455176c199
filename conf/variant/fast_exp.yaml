# Attention whose softmax takes its exponential from a polynomial of this degree.
fast_exp:
  swap: evalkit.swaps.attention:fast_exp
  declares: {role: attention}
  degree: 2
  include: []
  exclude: []
