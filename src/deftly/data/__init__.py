"""Datasets of episodes: file formats, feature selection, validation, caching and writing."""
