"""What differs by operating system: the only place for `sys.platform`, /proc and fcntl."""
