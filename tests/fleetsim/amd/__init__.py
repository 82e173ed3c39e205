"""A simulated AMD machine. See README.md."""
