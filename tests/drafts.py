"""Draft trees for tests that know what will be sampled."""

from unittest import mock

from headlong.types.steps import Draft


def stalled(engine):
    """Within this, the engine reads steps and launches none. It takes a draft only once it has caught up like that."""
    return mock.patch.object(engine.scheduler, "schedule", lambda: None)


def random_tree(rng, truth, size, vocab_size):
    """A draft of `size` nodes with a start of `truth` as one path, scattered among blind guesses."""
    on_path = set(rng.sample(range(size), min(len(truth), size)))
    remaining, tip = iter(truth), -1
    tokens, parents = [], []
    for node in range(size):
        if node in on_path:
            tokens.append(next(remaining))
            parents.append(tip)
            tip = node
        else:
            tokens.append(rng.randrange(vocab_size))
            parents.append(rng.randrange(-1, node))
    return Draft(tokens, parents)
