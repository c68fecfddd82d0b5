"""Named configurations of `train`."""
