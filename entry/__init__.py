"""One PyTorch training loop for every accelerator, and a race-free way to find a GPU."""
