"""The trainer, its optimizers and callbacks, and data parallelism."""
