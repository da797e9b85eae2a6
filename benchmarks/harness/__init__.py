"""What every benchmark needs: timing, a crash-proof worker, parallel compiling and result files."""
