# In generate: blanks suppressed tokens by index, with no search of the vocabulary. Exact.
quick_suppress:
  swap: evalkit.swaps.suppression:quick_suppress
