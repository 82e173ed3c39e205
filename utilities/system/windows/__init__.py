"""The Windows side of `locks`, `jobs` and `processes`."""
