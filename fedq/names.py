"""When two spellings are one name. It stands apart from `fedq.tables`, which imports Polars."""

import unicodedata


def name_key(name: str) -> str:
    """What two spellings of one name share, whatever their letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
