"""Selects a policy's observations and actions in a dataset, and infers their structure."""
