# What `evalkit run` does when it is given no data. 201 clips prove only a loose budget.
data: demo
model: openai/whisper-tiny
budget: 5pp
batch_size: 4
timing:
  pairs: 6
hydra:
  sweeper:
    params:
      variant: lossless,merge_silence+int8+lossless,drop_layers
