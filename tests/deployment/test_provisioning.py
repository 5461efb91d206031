import base64
import json
import shlex
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedq.errors import FedqError
from fedq.provisioning.documents import read_card, read_invitation
from fedq.provisioning.files import write_document
from fedq.provisioning.pods import regroup
from fedq.runtime.endpoint import parse_address
from support.fuzz import changed_anywhere


def test_private_keys_are_their_owners_alone_and_never_travel(deployment):
    deployment.provision("a", "b")
    keys = list(Path().rglob("*.key"))
    assert len(keys) == 8
    assert {(key.stat().st_mode & 0o777, key.parent.stat().st_mode & 0o777) for key in keys} == {
        (0o600, 0o700)
    }
    public = b"".join(p.read_bytes() for p in Path().rglob("*") if p.is_file() and p not in keys)
    assert b"PRIVATE" not in public
    for seed in (key.read_bytes() for key in keys if key.name == "identity.key"):
        assert base64.b64encode(seed) not in public

    Path("a/private/identity.key").chmod(0o640)
    with pytest.raises(FedqError, match="chmod 600"):
        deployment.fedq("site", "run", "a")
    for again in (
        ["init", "fed", "--broker", deployment.url],
        ["site", "init", "b", "--name", "b", "--data", "."],
    ):
        with pytest.raises(FedqError, match="already set up"):
            deployment.fedq(*again)


def test_a_sites_folder_and_the_access_list_are_private(deployment):
    Path("empty").mkdir(0o755)
    deployment.provision("a", "empty")
    modes = [Path(each).stat().st_mode & 0o777 for each in ("a", "empty", "fed/broker/acl")]
    assert modes == [0o700, 0o700, 0o600]


def test_the_broker_is_not_moved_to_a_bad_address(deployment):
    before = deployment.provision("a").fed.register()
    for url in ("nonsense", "mqtt://127.0.0.1"):
        with pytest.raises(FedqError, match=url):
            deployment.fedq("renew", "fed", "--broker", url)
    assert deployment.fed.register() == before


def test_everyone_is_shown_the_same_fingerprint(deployment):
    deployment.fedq("init", "fed", "--broker", deployment.url)
    line = next(x for x in deployment.enroll("a", "b", "c").splitlines() if "Roster finger" in x)
    shown = deployment.fedq("site", "join", "a", "fed/invitations/a.json", answer="y\n")
    assert line in shown
    assert "  b\n  c\n" in shown
    join_b = "site", "join", "b", "fed/invitations/b.json"
    with pytest.raises(FedqError, match="not the one given"):
        deployment.fedq(*join_b, "--yes", "--fingerprint", "0000")
    with pytest.raises(FedqError, match="not accepted"):
        deployment.fedq(*join_b, answer="")
    assert not Path("b/membership.json").exists()
    deployment.fedq(*join_b, "--fingerprint", line.partition(": ")[2].upper())


def test_a_changed_roster_needs_consent_and_cannot_be_rolled_back(deployment):
    deployment.provision("a", "b", "c")
    old = Path("fed/invitations/a.json").rename("old.json")
    deployment.fedq("remove", "fed", "b", "c")
    deployment.fedq("site", "init", "c2", "--name", "c", "--data", ".")
    deployment.enroll("d")
    deployment.fedq("enroll", "fed", "c2/card.json")
    join = "site", "join", "a", "fed/invitations/a.json"
    with pytest.raises(FedqError, match="not accepted"):
        deployment.fedq(*join, answer="n\n")
    assert list(deployment.site("a").membership().rosters[-1].sites) == ["a", "b", "c"]
    shown = deployment.fedq(*join, answer="yes\n")
    assert "b  REMOVED\n  c  NEW KEY\n  d  NEW\n" in shown
    assert "It was a, b, c" in shown
    with pytest.raises(FedqError, match="older than"):
        deployment.fedq("site", "join", "a", old, "--yes")
    with pytest.raises(FedqError, match="does not hold this site's key"):
        deployment.join("c")


def test_the_wrong_invitation_or_card_is_refused(deployment):
    deployment.provision("a", "b")
    deployment.fedq("init", "other", "--broker", deployment.url)
    deployment.fedq("enroll", "other", "a/card.json")
    invitation = read_invitation(Path("fed/invitations/a.json"))
    shorter = msgspec.structs.replace(
        invitation.roster, sites={"a": invitation.roster.sites["a"]}, pods=()
    )
    write_document(Path("changed.json"), msgspec.structs.replace(invitation, roster=shorter))
    Path("newer.json").write_text('{"format": 2, "whatever": 1}')
    for file, message in {
        "changed.json": "changed after it was signed",
        "fed/invitations/b.json": "is for 'b', and this site is a",
        "other/invitations/a.json": "another coordinator",
        "a/card.json": "is not an invitation",
        "a/private/identity.key": "is not an invitation",
        "newer.json": "has format 2",
    }.items():
        with pytest.raises(FedqError, match=message):
            deployment.fedq("site", "join", "a", file, "--yes")

    before = deployment.fed.register()
    deployment.fedq("site", "init", "twin", "--name", "a", "--data", ".")
    deployment.fedq("site", "init", "upper", "--name", "A", "--data", ".")
    deployment.edit("b/card.json", '"b"', '"z"')
    for site, message in {"twin": "Another card", "upper": "letter case", "b": "changed"}.items():
        with pytest.raises(FedqError, match=message):
            deployment.fedq("enroll", "fed", f"{site}/card.json")
    deployment.fedq("enroll", "fed", "a/card.json")
    assert deployment.fed.register() == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_card_survives_e_mail(deployment, encoding):
    card = deployment.site("a").create("a", Path())
    text = json.dumps(json.loads(Path("a/card.json").read_text()), indent=8, sort_keys=True)
    Path("saved.txt").write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert read_card(Path("saved.txt")) == card


@pytest.mark.parametrize(
    ("name", "read"), [("a/card.json", read_card), ("fed/invitations/a.json", read_invitation)]
)
def test_a_damaged_card_or_invitation_is_refused_or_means_the_same(deployment, name, read):
    deployment.provision("a", "b", "c")
    whole, raw, path = read(Path(name)), Path(name).read_bytes(), Path("damaged.json")
    edited = changed_anywhere(json.loads(raw)).map(lambda it: json.dumps(it, default=str).encode())
    garbled = st.builds(
        lambda at, cut, put: raw[: at % len(raw)] + put + raw[at % len(raw) + cut :],
        *(st.integers(0, 4000), st.integers(0, 4), st.binary(max_size=4)),
    )

    @settings(max_examples=200)
    @given(edited | garbled)
    def check(content):
        path.write_bytes(content)
        with suppress(FedqError):
            assert read(path) == whole

    check()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("mqtt://broker.example.org", "has no TLS"),
        ("ws://192.0.2.1:80", "has no TLS"),
        ("mqtt://localhost.example.org", "has no TLS"),
        ("mqtts://me:s3cret@localhost", "holds a user name"),
        ("localhost:8883", "not a broker's address"),
        ("mqtts://localhost:99999", "not a broker's address"),
        ("mqtts://local\nhost", "not a broker's address"),
        ("mqtts://", "not a broker's address"),
    ],
)
def test_bad_addresses_are_refused_before_anything_is_made(deployment, url, message):
    with pytest.raises(FedqError, match=message) as caught:
        deployment.fedq("init", "fed", "--broker", url)
    assert "s3cret" not in str(caught.value)
    assert not Path("fed").exists()


def test_addresses_take_their_schemes_ports():
    found = [parse_address(url) for url in ("mqtts://a.org", "wss://a.org", "mqtt://[::1]")]
    assert [(a.port, a.loopback) for a in found] == [(8883, False), (443, False), (1883, True)]


def test_a_folder_with_odd_characters_stays_text(deployment, mosquitto):
    folder = Path('my "fed" 100% $HOME')
    deployment.fedq("init", folder, "--broker", deployment.url)
    deployment.start_broker(mosquitto, folder / "broker/mosquitto.conf")
    deployment.fedq("check", folder)
    unit = (folder / "broker/fedq-broker.service").read_text()
    start = next(line for line in unit.splitlines() if line.startswith("ExecStart="))
    config = shlex.split(start.replace("%%", "%").replace("$$", "$"))[-1]
    assert Path(config) == (folder / "broker/mosquitto.conf").absolute()
    with pytest.raises(FedqError, match="control character"):
        deployment.fedq("init", "x\nallow_anonymous true", "--broker", deployment.url)
    with pytest.raises(FedqError, match="control character"):
        deployment.fedq("site", "init", "x\nUser=root", "--name", "x", "--data", ".")


names = st.sets(st.sampled_from("abcdefghijklmnop"))


@given(names, names, st.integers(2, 5))
def test_pods_cover_the_sites_and_at_most_one_whole_pod_is_disturbed(first, second, size):
    before = regroup((), first, size)
    after = regroup(before, second, size)
    assert sorted(name for pod in after for name in pod) == sorted(second)
    assert all(len(pod) >= min(size, len(second)) for pod in after)
    whole = [pod for pod in before if len(pod) >= size and set(pod) <= second]
    assert sum(pod not in after for pod in whole) <= 1
    assert regroup(after, second, size) == after
