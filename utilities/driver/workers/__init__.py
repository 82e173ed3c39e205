"""Programs for child processes. Each has a generator `work(request)` that yields plain values.

They run under `python -I -S`, outside the package, so they import nothing from it. They import
little else either, because every search pays for their start.
"""
