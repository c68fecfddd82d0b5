"""Networks that map a noisy sequence, a time and a context to a prediction."""
