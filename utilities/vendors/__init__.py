"""What differs by maker of device. Drivers are called in child processes, under a deadline."""
