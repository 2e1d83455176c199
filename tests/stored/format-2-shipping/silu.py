def silu(x):
    return x * (1.01 * x).sigmoid()
