from fedq_sites.core.spares import Spares

SIZE = 16 << 20


def address(array):
    return array.__array_interface__["data"][0]


def test_a_buffer_comes_back_only_when_its_last_view_is_gone():
    spares = Spares()
    first = spares.take(SIZE)
    place, kept = address(first), first.view("<f4")[:6].reshape(2, 3)
    del first
    second = spares.take(SIZE)
    assert address(second) != place
    del kept
    assert address(spares.take(SIZE)) == place
    assert spares.take(2 * SIZE).size == 2 * SIZE
