# The steps that `searches.py` found for whisper-tiny at 1pp. It calibrates on the data of each run.
silence: {swap: merge_silence, margin: 0.3}
blocks: {swap: int8, smoothing: 0.5, include: [layers], exclude: [model.encoder.layers.0]}
first: {swap: int8, include: [model.encoder.layers.0]}
head: {swap: shortlist, include: [proj_out]}
free: {swap: lossless}
guard: {swap: stop_loops}
