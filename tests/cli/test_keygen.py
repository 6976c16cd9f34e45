"""`tensorbroker keygen`, and the files that it writes."""

import tomllib

import pytest
import zmq
from click.testing import CliRunner

import tensorbroker as tb
from tensorbroker.cli import main
from tensorbroker.net import keys
from tensorbroker.net.keys import ClientKey
from tensorbroker.server.auth import Keyring
from tests.helpers import posix_only


def keygen(*arguments):
    return CliRunner().invoke(main, ["keygen", *map(str, arguments)])


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fields(path):
    return tomllib.loads(path.read_text())


def assert_refused(result, words):
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert words in result.output


@pytest.fixture
def folder(tmp_path):
    result = keygen(folder := tmp_path / "new" / "keys")
    assert (result.exit_code, str(folder / "client.key") in result.output) == (0, True)
    return folder


def test_the_clients_file_holds_its_own_keys_and_only_the_public_one_of_the_broker(folder):
    assert set(files(folder)) == {"broker.key", "client.key", "allowed/client.pub"}
    client, broker = fields(folder / "client.key"), fields(folder / "broker.key")
    assert zmq.curve_public(client["secret"].encode()).decode() == client["public"] != broker["public"]
    assert client == {"format": 1, "public": client["public"], "secret": client["secret"], "broker": broker["public"]}
    assert fields(folder / "allowed/client.pub") == {"format": 1, "public": client["public"]}


@posix_only
def test_only_the_owner_can_read_or_change_anything(folder):
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.rglob("*")]} == {0}


@pytest.mark.parametrize("flags", [[], ["--add", "client"], ["--add", "broker"]], ids=str)
def test_nothing_is_overwritten(folder, flags):
    before = files(folder)
    assert_refused(keygen(folder, *flags), "never overwritten")
    assert files(folder) == before


def test_a_folder_that_holds_only_a_clients_key_is_left_alone(tmp_path):
    (tmp_path / "client.key").write_bytes(b"of another broker")
    assert_refused(keygen(tmp_path), "never overwritten")
    assert files(tmp_path) == {"client.key": b"of another broker"}


def test_clients_are_added_and_revoked_one_by_one(folder):
    assert keygen(folder, "--add", "node-7.a").exit_code == 0
    first, added = ClientKey.read(folder / "client.key"), ClientKey.read(folder / "node-7.a.key")
    assert first.broker == added.broker and first.pair != added.pair
    assert Keyring(folder).allowed().keys() == {first.pair.public, added.pair.public}
    assert keygen(folder, "--revoke", "client").exit_code == 0
    assert Keyring(folder).allowed().keys() == {added.pair.public}
    assert_refused(keygen(folder, "--revoke", "client"), "its clients are 'node-7.a'")


def test_a_client_can_be_added_after_the_whole_allow_list_was_deleted(folder):
    (folder / "allowed/client.pub").unlink()
    (folder / "allowed").rmdir()
    assert keygen(folder, "--add", "next").exit_code == 0
    assert len(Keyring(folder).allowed()) == 1


@pytest.mark.parametrize("flag", ["--add", "--revoke"])
@pytest.mark.parametrize("name", ["", "../x", "a/b", ".hidden", "x" * 65])
def test_a_name_cannot_lead_out_of_the_folder(folder, tmp_path, flag, name):
    before = files(tmp_path)
    assert_refused(keygen(folder, flag, name), "a client's name")
    assert files(tmp_path) == before


def test_a_scope_is_in_the_allow_list_alone_in_a_format_of_its_own(folder):
    assert keygen(folder, "--add", "a", "--namespace", "a-*", "--namespace", "both", "--read-only").exit_code == 0
    client = fields(folder / "a.key")
    assert (client["format"], client.keys()) == (1, fields(folder / "client.key").keys())
    scope = {"namespaces": ["a-*", "both"], "read_only": True}
    assert fields(folder / "allowed/a.pub") == {"format": 2, "public": client["public"], **scope}


@pytest.mark.parametrize("pattern", ['a"b\\', "two  spaces", "line\nbreak\x7f", "آزمایش-*", "🙂", "[[]x]", "[z-a"])
def test_a_pattern_is_kept_as_it_was_given(folder, pattern):
    assert keygen(folder, "--add", "a", "--namespace", pattern).exit_code == 0
    key = Keyring(folder).allowed()[fields(folder / "a.key")["public"]]
    assert (key.name, key.namespaces, key.read_only, key.may_see("other")) == ("a", (pattern,), False, False)


@pytest.mark.parametrize(
    ("patterns", "words"),
    [([""], "1 to 256 characters"), (["x" * 257], "1 to 256"), (["\udc80"], "Unicode"), (["x"] * 33, "1 to 32")],
)
def test_a_bad_pattern_writes_nothing(folder, patterns, words):
    before = files(folder)
    assert_refused(keygen(folder, "--add", "a", *(f"--namespace={pattern}" for pattern in patterns)), words)
    assert files(folder) == before


@pytest.mark.parametrize("flag", ["--read-only", "--namespace=x"])
def test_a_scope_needs_a_key_to_add(tmp_path, flag):
    result = keygen(tmp_path, flag)
    assert (result.exit_code, "need --add" in result.output, files(tmp_path)) == (2, True, {})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("format = 2", "format = 1"),
        ("format = 2", "format = 3"),
        ("namespaces", "namespace"),
        ("read_only = true", ""),
        ("true", '"true"'),
        ('["a-*"]', '"a-*"'),
        ('["a-*"]', "[]"),
    ],
)
def test_a_scope_that_is_not_whole_gives_no_rights(folder, old, new):
    keygen(folder, "--add", "a", "--namespace", "a-*", "--read-only")
    entry, complaints = folder / "allowed/a.pub", []
    entry.write_text(entry.read_text().replace(old, new))
    assert [key.name for key in Keyring(folder).allowed(complaints.append).values()] == ["client"]
    assert [str(entry) in complaint for complaint in complaints] == [True]


def test_a_key_that_is_listed_twice_keeps_its_scope(folder):
    keygen(folder, "--add", "m", "--read-only")
    public = fields(folder / "m.key")["public"]
    for name in "az":
        keys.write(folder / f"allowed/{name}.pub", "", public=public)
    assert Keyring(folder).allowed()[public].read_only


def test_adding_needs_the_brokers_keys(tmp_path):
    assert_refused(keygen(tmp_path, "--add", "x"), "holds no broker.key")


def test_a_folder_that_cannot_be_made_is_a_one_line_error(folder):
    assert_refused(keygen(folder / "client.key" / "below"), "cannot write")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "  \n\n  ", "\u00a0\n"], ids=repr)
def test_a_key_survives_editors_and_pasting(folder, encoding, newline):
    text = (folder / "client.key").read_text().strip().replace("\n", newline)
    (folder / "copy").write_bytes(text.encode(encoding))
    assert ClientKey.read(folder / "copy") == ClientKey.read(folder / "client.key")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text, key: "", "not a key file"),
        (lambda text, key: text[:-10], "not a key file"),
        (lambda text, key: key["secret"], "not a key file"),
        (lambda text, key: text.replace("format = 1", "format = 2"), "format 2"),
        (lambda text, key: text.replace(key["secret"], key["secret"][1:]), "no 'secret' key"),
        (lambda text, key: text.replace(key["broker"], "#" * 40), "no 'broker' key"),
        (lambda text, key: text.replace(key["public"], key["broker"]), "does not belong"),
    ],
)
def test_a_damaged_key_is_refused_by_name_and_never_quoted(folder, vacant_address, damage, words):
    key = fields(path := folder / "client.key")
    path.write_text(damage(path.read_text(), key))
    with pytest.raises(tb.Invalid, match=words) as raised:
        tb.connect(vacant_address, key=path)
    assert str(path) in str(raised.value)
    assert key["secret"][1:20] not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "words"), [("broker.key", "needs client.key"), ("absent", "cannot read"), ("allowed", "cannot read")]
)
def test_the_wrong_file_is_refused(folder, vacant_address, name, words):
    with pytest.raises(tb.Invalid, match=words):
        tb.connect(vacant_address, key=folder / name)


@pytest.mark.parametrize("read", ["read_text", "read_bytes"])
def test_a_key_given_in_place_of_its_path_stays_out_of_the_error(folder, vacant_address, read):
    with pytest.raises(tb.Invalid, match="take the path") as raised:
        tb.connect(vacant_address, key=getattr(folder / "client.key", read)())
    assert fields(folder / "client.key")["secret"] not in str(raised.value)


def test_a_keys_repr_hides_its_secret(folder):
    key = ClientKey.read(folder / "client.key")
    assert key.pair.secret not in repr(key)
