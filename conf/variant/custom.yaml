# Your own kernel (file.py:name), for the layers that replaces names, or a function of the model.
custom:
  swap: evalkit.swaps.custom:custom
  declares: {code: kernel}
  kernel: null
  replaces: null
  include: []
  exclude: []
