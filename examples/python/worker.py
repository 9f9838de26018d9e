"""A worker process in Python. A pool runs it with `Processes::command`."""

import os
import select
import signal
import socket
import threading
import time

from frames import CBOR, VERSION, envelopes, send


def sleep(job):
    time.sleep(job["ms"] / 1000)
    return job


JOBS = {
    "echo": lambda value: value,
    "divide": lambda pair: pair[0] / pair[1],
    "sleep": sleep,
}

# The socket arrives as standard input. Move it, so that no job or subprocess reads from it.
pool = socket.socket(fileno=os.dup(0))
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def die():
    """The worker leads a process group, which has its subprocesses."""
    os.killpg(os.getpid(), signal.SIGKILL)


def die_with_the_pool():
    hang_up = select.poll()
    hang_up.register(pool, select.POLLHUP)
    hang_up.poll()
    die()


threading.Thread(target=die_with_the_pool, daemon=True).start()
send(pool, type="hello", versions=[VERSION], codecs=[CBOR], jobs=list(JOBS))

for envelope in envelopes(pool):
    if envelope["type"] == "hello":
        send(pool, type="ready")  # after building any state
    elif envelope["type"] == "submit":
        try:
            send(pool, type="result", id=envelope["id"], payload=JOBS[envelope["job"]](envelope.get("payload")))
        except Exception as error:
            send(pool, type="error", id=envelope["id"], code="failed", message=repr(error), started=True)
    elif envelope["type"] == "close":
        break
    # A "cancel" is ignored, so a job that outlasts the grace has its process killed.
else:
    die()
