"""Getting a policy to a robot: opening any kind, exporting it, and serving it."""
