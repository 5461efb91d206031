"""Topics. Each site has one to write and one to read, and nothing is retained."""

ROOT = "fedq"


def uplink(federation: str, site: str) -> str:
    """From a site to the aggregator, which subscribes with `site="+"`."""
    return f"{ROOT}/{federation}/up/{site}"


def downlink(federation: str, site: str) -> str:
    return f"{ROOT}/{federation}/down/{site}"


def echo(federation: str, party: str) -> str:
    """A party writes here and reads it back: a publish that an ACL denies looks successful."""
    return f"{ROOT}/{federation}/echo/{party}"


def party_of(topic: str) -> str:
    return topic.rpartition("/")[2]


def is_uplink(topic: str) -> bool:
    return topic.split("/")[2] == "up"
