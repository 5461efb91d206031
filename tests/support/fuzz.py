"""Settings tables with one value changed to anything that TOML can hold."""

import copy

from hypothesis import strategies as st

ANYTHING = st.recursive(
    st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats()
    | st.text(max_size=8)
    | st.dates(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2)
    ),
    max_leaves=4,
)


@st.composite
def changed_anywhere(draw, table):
    place = table = copy.deepcopy(table)
    while True:
        key = draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
        if isinstance(place[key], dict | list) and place[key] and draw(st.integers(0, 5)):
            place = place[key]
        elif draw(st.integers(0, 5)):
            place[key] = draw(ANYTHING)
            return table
        else:
            del place[key]
            return table
