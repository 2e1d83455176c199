# torch.compile on the encoder and the decoder.
compile:
  swap: evalkit.swaps.compiled:compile_stacks
  declares: {role: compile, whole_model: true, taints_process: true, exact: true}
  cuda_graphs: false
  include: []
  exclude: []
