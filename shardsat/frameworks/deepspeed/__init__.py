"""DeepSpeed's config."""
