"""Transforms between the data's units and the networks' inputs and outputs. The exported graph includes them."""
