"""The settings of transformers and accelerate."""
