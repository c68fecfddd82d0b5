"""LeRobot's diffusion policy checkpoints, sampled with deftly's solver."""
