"""The check that every kind of order goes through: saves and loads change nothing."""

import copy
import itertools
import pickle

import numpy as np

import aloader


def with_draw(sample):
    """A transform that makes ``aloader.rng()`` part of what is compared."""
    return sample, int(aloader.rng().bit_generator.random_raw() >> 1)


def plain(batch):
    """``batch`` as builtins, which ``==`` can compare."""
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)):
        return [plain(item) for item in batch]
    return np.asarray(batch).tolist() if hasattr(batch, "__array__") else batch


def steps(loader, epochs):
    """``(epoch, batch)`` from the loop that the docs recommend."""
    for epoch in range(loader.epoch, epochs):
        empty = True
        for batch in loader:
            empty = False
            yield epoch, plain(batch)
        assert not empty, f"the pass over epoch {epoch} was empty"


def assert_resumes(make, chains=None, *, epochs=3, limit=None):
    """Any chain of saves and loads gives the batches, in the epochs, of one unbroken run.

    Args:
        make: Returns a fresh loader, as a restarted program would.
        chains: Each says how many batches successive loaders deliver before they save, and then a
            last loader delivers the rest. By default: a stop at each batch in turn, a stop after
            every batch, and a load that is saved again at once. That takes about three loaders
            for each batch, so name a few chains where loaders start processes.
        limit: Batches in all, for a loader whose epoch never ends.
    """
    with make() as loader:
        states, unbroken = [loader.state_dict()], []
        for step in itertools.islice(steps(loader, epochs), limit):
            unbroken.append(step)
            states.append(loader.state_dict())
        if limit is None:
            assert plain(loader.state_dict()) == plain(states[-1]), "leaving the loop moved it"
    total = len(unbroken)
    assert total
    if chains is None:
        chains = [*([stop] for stop in range(total + 1)), [1] * total, [0, 0, 2, 0, 3]]

    for chain in chains:
        state, found = None, []
        for count in [*chain, None]:
            if limit is not None:
                count = min(limit if count is None else count, limit - len(found))
            with make() as loader:
                if state is not None:
                    given = copy.deepcopy(state)
                    loader.load_state_dict(given)
                found += itertools.islice(steps(loader, epochs), count)
                if state is not None:
                    assert plain(given) == plain(state), "loading changed the caller's state"
                state = pickle.loads(pickle.dumps(loader.state_dict()))
            assert found == unbroken[: len(found)], f"with stops after {chain}"
        assert len(found) == total, f"with stops after {chain}"
