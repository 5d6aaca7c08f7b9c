"""Compares planned steps with eager ones: `lowtide.verify` and `lowtide check`."""
