"""Starting a job that holds a file's flags for as long as it runs."""

import sys

if sys.platform == "win32":
    from .windows.jobs import become_job, start_job
else:
    from .unix.jobs import become_job, start_job

__all__ = ["become_job", "start_job"]
