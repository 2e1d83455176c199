# In generate: ends a row that repeats itself or outruns its input, and keeps one copy.
stop_loops:
  swap: evalkit.swaps.loops:stop_loops
  declares: {stops_loops: true}
