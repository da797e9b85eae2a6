"""Every built-in type and three hybrids at equal size and tokens: what each learns, and what it costs."""
