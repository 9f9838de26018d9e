"""Runs jobs in a pool that listens on a socket, and prints each outcome.

    cargo run --example job_server -- --socket pool.sock
    JOIN_TOKEN=... python3 client.py pool.sock echo '"hello"' '[1, 2]'
"""

import json
import os
import socket
import sys
import threading

from frames import CBOR, VERSION, envelopes, send

path, job, *values = sys.argv[1:]
pool = socket.socket(socket.AF_UNIX)
pool.connect(path)
replies = envelopes(pool)

send(pool, type="hello", versions=[VERSION], codecs=[CBOR], token=os.environ["JOIN_TOKEN"])
answer = next(replies)
if answer["type"] == "error":
    sys.exit(answer["message"])

payloads = [json.loads(value) for value in values]


def submit_all():
    for index, payload in enumerate(payloads):
        send(pool, type="submit", id=index, job=job, payload=payload)


# The pool stops reading from a client that leaves its replies unread.
threading.Thread(target=submit_all, daemon=True).start()

# Replies come in the order that the jobs end.
for reply in sorted((next(replies) for _ in values), key=lambda reply: reply["id"]):
    print(json.dumps(reply["payload"]) if reply["type"] == "result" else f"{reply['code']}: {reply['message']}")
