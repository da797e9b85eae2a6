"""Softmax attention: plain, with a forget gate (FoX), and with reflections (PaTH)."""
