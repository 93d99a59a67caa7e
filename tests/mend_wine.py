"""Importing this makes Wine 8 deliver the wake-ups that threads send to an asyncio loop.

A thread wakes a loop by sending a zero byte to a non-blocking socket. Wine 8 refuses such a send
while another thread's is under way, even once the loop has read that one and gone back to sleep.
asyncio takes a refusal for a full socket, which would wake the loop anyway, so the loop sleeps on.

``.ci/wine`` imports it from a ``.pth`` file, so it applies to workers and scripts too.
"""

import socket
import time

_send = socket.socket.send


def _send_wake_ups_again(self, data, flags=0):
    # A lock won't do: at exit, a daemon thread may be stopped while it holds one.
    for _ in range(5000 if data == b"\0" else 0):
        try:
            return _send(self, data, flags)
        except BlockingIOError:
            time.sleep(0.001)
    return _send(self, data, flags)


socket.socket.send = _send_wake_ups_again
