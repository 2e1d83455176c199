# Any quantization config of torchao, which must be installed.
torchao:
  swap: evalkit.swaps.torchao_config:quantize
  declares: {role: linear, bytes_per_weight: 1, packages: [torchao]}
  config: Int8DynamicActivationInt8WeightConfig
  arguments: null
  include: []
  exclude: []
