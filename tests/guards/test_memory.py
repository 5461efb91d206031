"""A site's memory is the same after a restart, however much of it has yet to be written."""

import numpy as np
import pytest

from guards.world import World, job_of


def updates_of(world):
    return world["a"].participation and world["a"].participation.updates


def landed(folder, count, bits=32):
    """With one of three sites down, no more can land."""
    world = World(folder, job_of(updates=20, bits=bits), "abc")
    world.run(100, lambda: updates_of(world) and updates_of(world).progress.landed == count)
    world.parties["b"].kill()
    world.run(5)
    return world


def restarted(world, facts=None):
    world.restart("a", facts)
    world.run(100, lambda: updates_of(world))
    return updates_of(world).memory


def stored_values(world):
    """Of updates that are no longer in flight."""
    facts = world.backup("a")
    return [key for key in facts if key.endswith("/values") and key[:-7] not in facts]


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("count", range(1, 7))
def test_a_restart_finds_the_same_memory(tmp_path, count, bits):
    world = landed(tmp_path, count, bits)
    before = updates_of(world).memory
    assert len(stored_values(world)) == (count - 1) % 4
    after = restarted(world)
    assert after is not before
    assert after.hash == before.hash != b""
    np.testing.assert_array_equal(after.values, before.values)


@pytest.mark.parametrize("lost", ["/memory", "2/values", "3/values"])
def test_a_memory_that_lacks_any_part_starts_afresh_and_leaves_nothing(tmp_path, lost):
    world = landed(tmp_path, 3)
    facts = world.backup("a")
    del facts[next(key for key in facts if key.endswith(lost))]
    memory = restarted(world, facts)
    assert (memory.values, memory.hash) == (None, b"")
    world.restart("b")
    assert world.run_to_end().error is None
    assert not stored_values(world)


def test_the_key_of_a_landed_update_is_not_kept_with_its_values(tmp_path):
    world = landed(tmp_path, 1)
    secret = updates_of(world).offered.record.secret

    def is_stored():
        return any(isinstance(v, bytes) and secret in v for v in world.backup("a").values())

    assert is_stored()
    world.restart("b")
    world.run(100, lambda: stored_values(world))
    assert stored_values(world)
    assert not is_stored()
