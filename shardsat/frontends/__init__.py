"""Where graphs come from: built-in models, files and PyTorch. A front end makes the forward pass only."""
