"""ProcessPoolExecutor as a contender. For each line read, it works for a slice and prints the count of jobs."""

import sys
import time
from concurrent.futures import ProcessPoolExecutor


def echo(value):
    return value


if __name__ == "__main__":
    workers, at_once, length, seconds = map(float, sys.argv[1:])
    payload = bytes(int(length)) if length else 1
    with ProcessPoolExecutor(int(workers)) as pool:
        for _ in sys.stdin:
            jobs, end = 0, time.monotonic() + seconds
            while time.monotonic() < end:
                futures = [pool.submit(echo, payload) for _ in range(int(at_once))]
                assert all(future.result() == payload for future in futures)
                jobs += len(futures)
            print(jobs, flush=True)
