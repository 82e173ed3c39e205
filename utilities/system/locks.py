"""Files with flags that the kernel clears when their holder dies, however it dies.

Several processes can hold one flag, and nobody needs the right to write to the file.
"""

import errno
import sys

from .flag_files import DRAFT_SUFFIX

if sys.platform == "win32":
    from .windows.locks import CAN_LOCK, FlagFile, delete, glimpse
else:
    from .unix.locks import CAN_LOCK, FlagFile, delete, glimpse

__all__ = [
    "CAN_LOCK",
    "DRAFT_SUFFIX",
    "NO_LOCKS_ERRORS",
    "PLATFORM_HAS_LOCKS",
    "FlagFile",
    "delete",
    "glimpse",
]

PLATFORM_HAS_LOCKS = sys.platform in ("linux", "win32")
NO_LOCKS_ERRORS = (errno.ENOLCK, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP)
