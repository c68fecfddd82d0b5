"""Finds the subgoals in demonstrations, and trains a hierarchical policy on them."""
