"""What the commands are made of: text, the training loop, checkpoints and conversion."""
