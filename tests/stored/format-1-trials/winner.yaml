# Approved within 50%: float32 on cpu, batch_size=1, backend=auto, result 060b593f5b-a06f.
format_version: 1
drop_layers:
  swap: drop_layers
  layers: [1, 2, 3]
  part: block
  include: [model.layers]
