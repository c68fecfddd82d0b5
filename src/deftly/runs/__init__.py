"""The run directory: its files, its manifest, its checkpoints, and migrations from earlier format versions."""
