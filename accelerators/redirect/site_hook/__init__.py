"""A folder for PYTHONPATH. It must hold nothing but sitecustomize, which Python runs at its start."""
