# ONNX Runtime, on your .onnx file or on one exported from the model. For one forward pass.
onnxruntime:
  swap: evalkit.runtimes.onnx:OnnxRuntime
  declares:
    kind: runtime
    bytes_per_weight: 4
    files: [path]
    companions: [.data, _data, "_data_[0-9]", "_data_[0-9][0-9]"]
    packages: [onnxruntime, onnxruntime-gpu]
  path: null
  quantize: null
