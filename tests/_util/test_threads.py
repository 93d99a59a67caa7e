"""Waiting across threads."""

from aloader._util.threads import Waiters


def test_a_waiter_that_signs_up_again_does_not_hold_the_waking_thread():
    waiters, woken = Waiters(), []

    def waiter():
        woken.append(None)
        if len(woken) < 100:
            waiters._waiters.append(waiter)

    waiters._waiters.append(waiter)
    waiters.wake()
    assert len(woken) == 1
    waiters.wake()
    assert len(woken) == 2
