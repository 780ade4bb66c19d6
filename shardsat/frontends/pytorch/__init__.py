"""PyTorch modules, `.pt2` files and Hugging Face configs, all through `torch.export`."""
