# The steps that `searches.py` found for whisper-tiny on short clips, at 1pp.
silence: {swap: merge_silence, stride: 16, margin: 0.3}
cache: {swap: cross_cache}
linears: {swap: int8}
merging: {swap: merge_tokens, share: 0.2, include: [model.encoder.layers.0]}
free: {swap: lossless}
guard: {swap: stop_loops}
