"""Fine-tuning in a simulator, one algorithm to a file."""
