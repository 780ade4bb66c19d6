"""Where graphs come from: built-in models, files, PyTorch, JAX and ONNX. A front end makes the forward pass only."""
