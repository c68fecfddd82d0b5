"""Diffusion state spaces, coordinate frames, rotations, pinhole cameras and splines."""
