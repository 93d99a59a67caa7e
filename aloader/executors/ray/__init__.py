"""Workers on a Ray cluster. Each actor runs an ordinary worker process, and relays its messages.

So a crash, a stuck sample or a timeout is found and explained just as it is on one machine.
"""
