"""The benchmark of whole layers: projections, convolutions, the op, norms and gates."""
