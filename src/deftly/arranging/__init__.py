"""Language-conditioned object rearrangement by diffusion over poses, after StructDiffusion (Liu et al. 2023)."""
