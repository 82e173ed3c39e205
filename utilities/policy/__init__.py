"""The rules, as pure functions: who may have a device, which is best, and how that is said."""
