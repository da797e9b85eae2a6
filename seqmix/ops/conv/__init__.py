"""The layers' short causal convolution."""
