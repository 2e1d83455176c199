# Approved within 900%: float32 on cpu, batch_size=1, backend=auto, result 331b9c9d57-1b0fc916.
format_version: 2
drop_layers:
  swap: drop_layers
  layers: [2]
  part: block
  include: [model.layers]
lossless: {swap: lossless}
found_on:
  model: llama
  choices: {'linear 48x16 float32, 1 rows': torch, 'linear 48x16 float32, 4 rows': torch, 'linear 48x16 float32, 16 rows': torch,
    'linear 48x16 float32, 64 rows': torch, 'linear 48x16 float32, 256 rows': torch, 'linear 16x16 float32, 1 rows': torch,
    'linear 16x16 float32, 4 rows': torch, 'linear 16x16 float32, 16 rows': torch, 'linear 16x16 float32, 64 rows': torch,
    'linear 16x16 float32, 256 rows': torch, 'projections 16+16+16x16 float32, 1 rows': fused, 'projections 16+16+16x16 float32, 4 rows': apart,
    'projections 16+16+16x16 float32, 16 rows': apart, 'projections 16+16+16x16 float32, 64 rows': apart,
    'projections 16+16+16x16 float32, 256 rows': apart, 'linear 64x16 float32, 1 rows': torch, 'linear 64x16 float32, 4 rows': torch,
    'linear 64x16 float32, 16 rows': torch, 'linear 64x16 float32, 64 rows': torch, 'linear 64x16 float32, 256 rows': torch,
    'linear 32x16 float32, 1 rows': torch, 'linear 32x16 float32, 4 rows': torch, 'linear 32x16 float32, 16 rows': torch,
    'linear 32x16 float32, 64 rows': torch, 'linear 32x16 float32, 256 rows': torch, 'projections 32+32x16 float32, 1 rows': fused,
    'projections 32+32x16 float32, 4 rows': apart, 'projections 32+32x16 float32, 16 rows': apart, 'projections 32+32x16 float32, 64 rows': apart,
    'projections 32+32x16 float32, 256 rows': apart, 'linear 16x32 float32, 1 rows': torch, 'linear 16x32 float32, 4 rows': torch,
    'linear 16x32 float32, 16 rows': torch, 'linear 16x32 float32, 64 rows': torch, 'linear 16x32 float32, 256 rows': torch,
    'linear 400x16 float32, 1 rows': torch, 'linear 400x16 float32, 4 rows': torch, 'linear 400x16 float32, 16 rows': torch,
    'linear 400x16 float32, 64 rows': torch, 'linear 400x16 float32, 256 rows': onednn, 'attention, 1 queries': native,
    'attention, 256 queries': native, rotary: native, RMSNorm 16: native, cache of 16384 values: torch,
    cache of 131072 values: preallocated, cache of 1048576 values: preallocated}
  decoding: {}
  keys:
    model: llama
    revision: null
    dtype: float32
    attention: null
    trust_remote_code: false
    model_args: {}
    backend: auto
  machine:
    device: cpu
    device_name: AMD EPYC
    cpu_flags: [avx2, avx512f, avx512_vnni, avx_vnni, avx512_bf16]
  files: {config.json: e2bd54a09620b0e2bc495082dc73c9d3, generation_config.json: a390a7c6babc38a17eaf1f7fc09342e0,
    model.safetensors: 1fa848745e364a5692bfd9e3bb2850b1, tokenizer.json: 0c8a98db21edb308dc5b735f8d6d0305,
    tokenizer_config.json: d63cba3366c523182742ff455f0164d6}
  content: 2cd785517324b8591084d57f18e93252
  signature: d48c5f486f9aec02330bf47d4d1341c1 9eee2997767f95a231c2838142b76fab
  searched: 273c5857d5 2a92cee69c 65cc02c207 6ef86d9d71 8854188464 f199af92ae
