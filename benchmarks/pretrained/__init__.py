"""Experiments on a pretrained RoPE model at long lengths: its conversion to PaTH, and tuning with TAPE."""
