"""The forms that `blobs=` takes."""

import pytest

import duto
from duto.blobs.location import location_of, without_secrets

LARGE = bytes(1_000_000)

# An asynchronous file system, as those of object stores are, that keeps its files in `bucket`.
OBJECT_STORE = """
import fsspec
from fsspec.asyn import AsyncFileSystem


class Store(AsyncFileSystem):
    protocol = "store"

    def _file(self, path):
        return Path("bucket", path.replace("/", " "))

    async def _pipe_file(self, path, value, **_):
        self._file(path).write_bytes(value)

    async def _cat_file(self, path, **_):
        return self._file(path).read_bytes()

    async def _rm_file(self, path, **_):
        self._file(path).unlink()

    async def _exists(self, path, **_):
        return False


fsspec.register_implementation("store", Store)
Path("bucket").mkdir(exist_ok=True)
"""


def names(folder):
    return [path.name for path in folder.iterdir()]


@pytest.mark.parametrize("layers", ["simplecache::", "filecache::", "blockcache::simplecache::"])
def test_a_chained_url_writes_to_the_store_behind_it(project, layers):
    project.write(f"""{OBJECT_STORE}
pipe = duto.Pipeline(blobs="{layers}store://remote/duto").pipe("p")
pipe.send(bytes(1_000_000))
print(*os.listdir("bucket"))
with pipe.receive() as messages:
    assert [message.body for message in messages] == [bytes(1_000_000)]
""")
    assert project.python("app.py").stdout.startswith("remote duto duto1-")
    assert names(project.folder / "bucket") == []
    assert not (project.folder / "remote").exists()


@pytest.mark.posix("fork")
def test_an_object_store_serves_both_sides_of_a_fork(project):
    project.write(f"""{OBJECT_STORE}
pipe = duto.Pipeline(blobs="store://remote").pipe("p")
pipe.send(b"a" * 1_000_000)
if os.fork() == 0:
    pipe.send(b"b" * 1_000_000)
    sys.exit()
assert os.wait()[1] == 0
pipe.send(b"c" * 1_000_000)
assert [message.body[:1] for message in pipe.peek()] == [b"a", b"b", b"c"]
""")
    project.python("app.py")


def test_a_program_without_the_code_follows_a_location_with_an_at_sign(project):
    project.write(f"""{OBJECT_STORE}
app = duto.Pipeline(blobs="store://container@account/duto")
app.filter("in", to="out")(lambda size: bytes(size))

if __name__ == "__main__":
    assert duto.Pipeline().pipe("out").peek()[0].body == bytes(1_000_000)
""")
    project.send("in", [1_000_000])
    project.drain()
    project.python("app.py")


@pytest.mark.parametrize(
    ("given", "folder"),
    [
        ("file://kept", "kept"),
        ("simplecache::kept", "kept"),
        ("simplecache::file://kept", "kept"),
        pytest.param("./a::b@c #1", "a::b@c #1", marks=pytest.mark.posix("colon in names")),
    ],
)
def test_a_folder_stays_where_it_was_named(project, monkeypatch, tmp_path_factory, given, folder):
    monkeypatch.chdir(project.folder)
    pipe = duto.Pipeline(url=project.url, blobs=given).pipe("p")
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    pipe.send(LARGE)
    assert len(names(project.folder / folder)) == 1
    assert pipe.peek()[0].body == LARGE


@pytest.mark.parametrize(
    "location",
    [
        "abfs://container@account.dfs.core.windows.net/duto",
        "simplecache::abfss://container@account.dfs.core.windows.net/duto",
        "s3://bucket/ann@example.com/10:30@home",
        "sftp://ann@host:2222/duto",
        "file:///data/a:b@c",
    ],
)
def test_a_recorded_location_is_the_same_place(location):
    assert without_secrets(location_of(location)) == location


@pytest.mark.parametrize(
    ("location", "recorded"),
    [
        ("sftp://ann:secret@host/duto", "sftp://host/duto"),
        ("ftp://ann@example.com:s/e@c::ret@host/duto", "ftp://host/duto"),
        ("simplecache::sftp://ann:secret@host/duto", "simplecache::sftp://host/duto"),
        ("dir://duto::sftp://ann:secret@host", "dir://duto::sftp://host"),
        ("https://secret@host/duto", "https://host/duto"),
        ("az://container/duto?sv=1&sig=secret", "az://container/duto?sv=1&sig=***"),
    ],
)
def test_a_recorded_location_has_no_secret(location, recorded):
    assert without_secrets(location_of(location)) == recorded


def test_a_runner_warns_of_blobs_in_one_processs_memory(project):
    project.write("app = duto.Pipeline(blobs='memory://')\napp.filter('in')(lambda body: None)")
    assert "no two processes share" in project.drain().stderr
