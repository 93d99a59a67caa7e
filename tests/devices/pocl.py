"""PoCL, an OpenCL device on the CPU whose queues are really asynchronous."""

import contextlib
import functools

import pyopencl as cl


@functools.cache
def context():
    [platform, *_] = (found for found in cl.get_platforms() if "Portable" in found.name)
    return cl.Context(platform.get_devices()[:1])


@contextlib.contextmanager
def held(queue):
    """Whatever is enqueued within the block stays in flight until its end."""
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    try:
        yield
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
