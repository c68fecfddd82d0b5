"""Plots, videos and the HTML report."""
