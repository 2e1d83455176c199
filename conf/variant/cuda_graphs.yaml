# On a GPU: replays each step of generate as one CUDA graph. Exact but for rounding.
cuda_graphs:
  swap: evalkit.swaps.cuda_graphs:cuda_graphs
