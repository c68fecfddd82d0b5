"""Networks that map images, depth maps, point clouds and text to tokens."""
