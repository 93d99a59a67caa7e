"""The loop that tests run on besides the default one: uvloop, or on Windows the selector loop."""

import asyncio
import sys

if sys.platform == "win32":
    NAME, new_event_loop = "selector", asyncio.SelectorEventLoop

    def run(coroutine):
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            return runner.run(coroutine)

else:
    import uvloop

    NAME, new_event_loop, run = "uvloop", uvloop.new_event_loop, uvloop.run
