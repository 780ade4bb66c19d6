"""The search over candidates: meshes, pipelines, microbatches and recipes."""
