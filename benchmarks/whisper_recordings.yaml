# The steps that `searches.py` found for whisper-tiny on long recordings, at 1pp.
cache: {swap: cross_cache}
linears: {swap: int8}
merging: {swap: merge_tokens, share: 0.2, include: [model.encoder.layers.2]}
free: {swap: lossless}
guard: {swap: stop_loops}
