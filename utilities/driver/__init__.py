"""Everything that speaks to a GPU driver. It does so in child processes, under a deadline."""
