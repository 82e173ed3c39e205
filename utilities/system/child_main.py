"""Run a worker: its parent's sys.path and one request from stdin, its messages to stdout.

The argument is the file of a bare worker, or the full name of any other.
"""

import _thread
import marshal
import os
import sys
from _queue import SimpleQueue
from io import BufferedReader

Question = tuple[dict[str, object], dict[str, str]]  # The request, and the variables to set first.


def _listen(requests: BufferedReader, questions: "SimpleQueue[Question]") -> None:
    """Pass the request on, and then end this process when the parent goes."""
    try:
        questions.put(marshal.load(requests))
        # The parent never writes again, so this returns when it dies, even while the driver hangs.
        os.read(requests.fileno(), 1)
    finally:
        os.kill(os.getpid(), 9)  # On Windows, even `os._exit` runs the cleanup of a driver that may hang.


def main() -> None:
    # What a library prints must not reach the replies. And on Windows, importing numpy blocks while a
    # thread reads descriptor 0.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    parents_path = marshal.load(requests)
    folder, name = os.path.split(sys.argv[1].removesuffix(".py"))
    sys.path = [*sys.path, *parents_path] if folder else parents_path
    if folder:  # A bare worker imports its neighbours as in the package, without the package.
        sys.modules["workers"] = package = type(sys)("workers")
        package.__path__, name = [folder], f"workers.{name}"
    questions: SimpleQueue[Question] = SimpleQueue()
    _thread.start_new_thread(_listen, (requests, questions))
    try:
        if folder and hasattr(worker := __import__(name, fromlist=["work"]), "prepare"):
            worker.prepare()
        request, variables = questions.get()
        os.environ.update(variables)
        for message in __import__(name, fromlist=["work"]).work(request):
            marshal.dump(message, replies)
            replies.flush()
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)  # For the debug log.
        marshal.dump({"error": f"{type(error).__name__}: {error}", "raised": True}, replies)
        replies.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
