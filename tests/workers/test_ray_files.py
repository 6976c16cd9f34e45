"""The folders and outputs of `train --ray`, which need no Ray."""

from pathlib import Path

import pytest

from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.files import replacing
from tensorbroker_workers.ray import outputs
from tests.helpers import posix_only, start_script, until


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_out_follows_the_learners_folder_and_keeps_other_files(tmp_path):
    out, remote = tmp_path / "out", tmp_path / "remote"
    out.mkdir(), remote.mkdir()
    earlier = {"result.json": b"old", "resume.npz": b"state", "notes": b"mine"}
    for name, data in earlier.items():
        (out / name).write_bytes(data)
    assert outputs.pack(out, resume=True) == {"result.json": b"", "resume.npz": b"state"}
    for name, data in outputs.pack(out, resume=False).items():
        (remote / name).write_bytes(data)
    watched = outputs.WatchedFolder(remote)
    assert watched.changes() == {}

    (remote / "result.json").unlink()
    with replacing(remote / "resume.npz") as file:
        file.write(b"new")
    outputs.apply(out, watched.changes() | {"../stray": b"x"})
    assert contents(out) == {"resume.npz": b"new", "notes": b"mine"}
    assert not (tmp_path / "stray").exists()
    assert watched.changes() == {}


def test_event_files_arrive_piece_by_piece(tmp_path):
    here, remote = tmp_path / "here", tmp_path / "remote"
    here.mkdir(), remote.mkdir()
    growing = outputs.GrowingFolder(remote)
    for piece in b"first", b"", b" second":
        with (remote / "events.out.tfevents.1").open("ab") as file:
            file.write(piece)
        outputs.append(here, growing.additions())
    assert contents(here) == {"events.out.tfevents.1": b"first second"}


def test_an_out_that_cannot_be_written_fails_before_anything_is_placed(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Mistake, match="can't write to"):
        outputs.pack(tmp_path / "file" / "run", resume=False)


@posix_only
def test_a_folder_is_private_and_goes_when_its_process_is_killed():
    source = """
        from tensorbroker_workers.ray.folder import PrivateFolder
        folder = PrivateFolder()
        print(folder.write("keys", {"client.key": b"secret"}))
        input()
    """
    with start_script(source) as owner:
        keys = Path(owner.stdout.readline().strip())
        assert [path.stat().st_mode & 0o777 for path in (keys.parent, keys / "client.key")] == [0o700, 0o600]
    until(lambda: not keys.parent.exists())
