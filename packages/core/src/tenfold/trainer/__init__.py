"""One worker's part of training: micro-batches, gradients and the optimizer."""
