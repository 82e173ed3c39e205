"""A simulated Intel GPU driver. See README.md."""
