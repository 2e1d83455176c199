# Removes blocks, or their attention or mlp part, from each stack; -1 is the last.
drop_layers:
  swap: evalkit.swaps.drop_layers:drop_layers
  declares: {role: drop}
  layers: [-2]
  part: block
  include: []
  exclude: []
