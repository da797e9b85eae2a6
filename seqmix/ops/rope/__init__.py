"""RoPE's rotation."""
