"""The delta layers' write strength and log decay, from their projections."""
