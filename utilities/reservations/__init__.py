"""Claims on GPUs, shared between processes and users through locked files. See docs/sharing.md."""
