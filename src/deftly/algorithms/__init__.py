"""Training algorithms: behavior cloning, distillation, continual learning, hierarchies and reinforcement learning."""
