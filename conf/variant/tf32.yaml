# On a GPU: float32 matmuls on tensor cores. The fair baseline for a float32 model.
tf32:
  swap: evalkit.swaps.tf32:tf32
  declares: {role: precision, whole_model: true}
