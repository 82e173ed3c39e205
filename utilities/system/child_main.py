"""Run the worker named on the command line: one request from stdin, its messages to stdout."""

import _thread
import marshal
import os
import sys


def _end_with_parent() -> None:
    # The parent never writes again, so this returns when it dies, even while the driver hangs.
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever a library prints must not reach the replies.
    sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "vendors", "nvidia"))
    worker = __import__(sys.argv[1], fromlist=["work"])
    request, search_path, variables = marshal.load(sys.stdin.buffer)
    _thread.start_new_thread(_end_with_parent, ())
    sys.path += search_path
    os.environ.update(variables)
    try:
        for message in worker.work(request):
            marshal.dump(message, replies)
            replies.flush()
    except Exception as error:
        marshal.dump({"error": f"{type(error).__name__}: {error}", "raised": True}, replies)
        replies.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
