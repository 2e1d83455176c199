# Every key of `evalkit run`, with its default. docs/reference.md explains them.
defaults:
  - _self_
  - task: asr
  - variant: none

model: ${task.model}
data: ${task.data}
data_revision: null
metric: ${task.metric}
reference: labels
limit: null
seed: 0
skip_bad_rows: false
first_label: 0
encoding: utf-8
ignore_columns: []

baseline: none
revision: null
trust_remote_code: false
model_args: {}
attention: null
dtype: auto
device: auto
backend: auto
threads: null
stop_loops: auto
batch_size: ${task.batch_size}

budget: ${task.budget}
min_speedup: auto
max_memory: null
max_size: null
max_length_change: 10%
rule: confident
confidence: 0.95
early_stop: true
groups: sampled
shapes: all

timing:
  enabled: true
  pairs: 24
  cache: hot
  resident: auto
search:
  goal: speed
  minutes: 20
  share: 0.25
try:
  seconds: 3
  timeout: 180
explain:
  tolerance: 0.01
suite: null
policy: null
attempts: null
timeout: 600
out: null
cache_dir: null
