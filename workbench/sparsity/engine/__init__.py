"""What carries a method out: the optimizer's hooks, and each weight's masks and latent values."""
