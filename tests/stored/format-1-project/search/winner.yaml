# Approved within 20pp: float32 on cpu, batch_size=16, backend=auto, result b1aaef0050-428fcff4.
format_version: 1
drop_layers:
  swap: drop_layers
  layers: [4]
  part: mlp
  include: [distilbert.transformer.layer]
drop_layers_2:
  swap: drop_layers
  layers: [0, 1, 2, 3, 5]
  part: block
  include: [distilbert.transformer.layer]
