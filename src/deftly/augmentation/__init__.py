"""Dataset augmentation: background inpainting, recovery trajectories and hindsight goal relabeling."""
