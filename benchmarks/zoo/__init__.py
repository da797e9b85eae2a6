"""The benchmark of every registered type in the same model, and of the baselines beside their peers."""
