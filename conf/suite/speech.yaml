# Word error rate on LibriSpeech, in clean speech and in harder speech.
speed: clean
checks:
  clean: {task: librispeech, budget: 1pp}
  other: {task: librispeech, data: "hf:openslr/librispeech_asr/other:test", budget: 2pp}
