"""Offline reinforcement learning, one algorithm to a file."""
