# CTranslate2, on your converted folder or on one converted from the model. For Whisper and generate.
ctranslate2:
  swap: evalkit.runtimes.ctranslate2:CTranslate2
  declares:
    kind: runtime
    decodes: true
    draws_noise: true
    bytes_per_weight: 4
    files: [path]
    packages: [ctranslate2]
  path: null
  compute_type: default
