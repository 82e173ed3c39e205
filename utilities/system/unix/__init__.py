"""The Linux side of `locks`, `jobs` and `processes`. macOS uses only `jobs`."""
