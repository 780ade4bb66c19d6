"""From a forward graph to all that one step runs: gradients, layers, microbatches and recomputation."""
