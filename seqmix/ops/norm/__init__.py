"""The layers' RMS norm, with an optional gate."""
