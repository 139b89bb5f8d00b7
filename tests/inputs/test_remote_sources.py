"""The hub against a server on loopback, buckets against a mock, and TFDS by a local builder."""

import gzip
import hashlib
import http.server
import io
import json
import socket
import sys
import threading
import time
import types

import fsspec
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants
from support import ROOT

from sflm_jax import data, storage
from sflm_jax.errors import TransientError, UserError
from sflm_jax.inputs.sources import read_records
from sflm_jax.inputs.tokenizer import load_tokenizer
from sflm_jax.runtime import hub as client
from sflm_jax.runtime import retries

PATH = "hf://datasets/owner/corpus/plain_text/train-*"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"tried to reach {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)


def parquet(*texts):
    pq.write_table(pa.table({"text": texts}), buffer := io.BytesIO())
    return buffer.getvalue()


def sha(content):
    return hashlib.sha1(content).hexdigest()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        commit = sha(b"".join(files.values()))
        fault = self.server.fault(self.command, path)
        if fault == "stall":
            self.rfile.read()  # Until the client gives up.
        if fault in ("stall", "reset"):
            return
        if isinstance(fault, int):
            return self.send_error(fault)
        if "/resolve/" in path:
            name = path.partition("/resolve/")[2].partition("/")[2]
            body = files[name]
            if self.command == "GET":
                self.server.downloads.append(name)
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(c), "oid": sha(c)} for n, c in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            body = json.dumps({"id": "owner/corpus", "sha": commit}).encode()
        self.send_response(200)
        for header in {
            "X-Repo-Commit": commit,
            "ETag": sha(body),
            "Content-Length": len(body),
        }.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.downloads, server.fault = [], lambda method, path: None
    server.files = {
        "README.md": b"A card.",
        "plain_text/train-1.parquet": parquet("c" * 40),
        "plain_text/train-0.parquet": parquet("a" * 40, "b" * 40),
        "plain_text/test-0.parquet": parquet("z" * 40),
    }
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()  # An open client keeps the proxy settings it started with.
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


class Bucket(fsspec.AbstractFileSystem):
    """Names, describes and remembers its objects as gcsfs does."""

    protocol, cachable = "gs", False

    def __init__(self, objects):
        super().__init__()
        self.objects, self.listed = objects, None

    def invalidate_cache(self, path=None):
        self.listed = None

    def ls(self, path, detail=True, **options):
        self.listed = self.listed or dict(self.objects)
        prefix, entries = f"{self._strip_protocol(path)}/".lstrip("/"), {}
        for name, content in self.listed.items():
            if name.startswith(prefix):
                child, slash, _ = name.removeprefix(prefix).partition("/")
                kind = {"type": "file", "generation": sha(content)}
                entries[prefix + child] = {"type": "directory"} if slash else kind
        return [{"name": name, "size": 0, **entry} for name, entry in entries.items()]

    def _open(self, path, **options):
        return io.BytesIO(self.objects[path])


@pytest.fixture
def bucket(monkeypatch):
    mock = Bucket(
        {
            "b/corpus/2.parquet": parquet("c" * 40, "d" * 40),
            "b/corpus/1.jsonl.gz": gzip.compress(b'{"text": "b"}'),
            "b/corpus/0[draft].txt": b"\xef\xbb\xbfa\r\n",
            "b/corpus/deep/3.txt": b"e",
            "b/corpus/.hidden/4.txt": b"h",
            "b/corpus/README.md": b"r",
            "b/corpus-2/5.txt": b"z",
        }
    )
    # The real one looks for credentials on the network as soon as it is made.
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.setattr(fsspec, "filesystem", {"gs": mock}.__getitem__)
    return mock


@pytest.fixture
def prepare(tmp_path):
    return lambda path, **options: data.prepare(
        data.DataSettings(path=path, length=10, cache_dir=str(tmp_path / "cache"), **options)
    )


def initials(path):
    return "".join(text[0] for (text,) in read_records(path, ["text"]))


def test_hub_files_are_chosen_by_glob_or_folder_and_read_in_order(hub):
    assert initials(PATH) == "abc"
    assert initials("hf://datasets/owner/corpus@v1/plain_text") == "zabc"
    assert initials("hf://datasets/owner/corpus") == "zabc"
    with pytest.raises(UserError, match=r"No file matches.*plain_text/train-1"):
        initials("hf://datasets/owner/corpus/data/*")


def test_a_reduced_run_downloads_only_what_it_reads(hub, prepare):
    prepare(PATH, max_documents=2)
    assert hub.downloads == ["README.md", "plain_text/train-0.parquet"]


def test_only_a_change_to_the_chosen_files_prepares_again(hub, prepare):
    first = prepare(PATH)
    hub.files["README.md"] = b"A new card."
    assert prepare(PATH).directory == first.directory
    hub.files["plain_text/train-1.parquet"] = parquet("d" * 40)
    assert prepare(PATH).fingerprint != first.fingerprint


def test_offline_finds_what_was_prepared_and_explains_what_is_missing(hub, prepare, monkeypatch):
    online = prepare(PATH, max_documents=2)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prepare(PATH, max_documents=2).fingerprint == online.fingerprint
    for path in (PATH, "hf://datasets/owner/other"):
        with pytest.raises(UserError, match=r"Cannot get hf://.*local copy"):
            prepare(path)


@pytest.fixture
def pauses(monkeypatch):
    """Ours, which take no time here. Those of the hub's client are skipped."""
    taken = []
    clock = types.SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken))
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(client, "_TIMEOUT_SECONDS", 0.5)
    return taken


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        (503, "/api/"),
        (429, "/tree/"),
        ("stall", "/api/"),
        ("cut", "/api/"),
        (500, "HEAD"),
        ("reset", "train-0"),
        (502, "GET /datasets"),
        ("cut", "train-1"),
    ],
)
def test_a_fault_of_the_hub_is_outlasted(hub, pauses, fault, where):
    hub.fault = lambda *request: fault if not pauses and where in " ".join(request) else None
    assert initials(PATH) == "abc"
    assert pauses


@pytest.mark.parametrize(
    "fetch",
    [
        lambda: initials(PATH),
        lambda: load_tokenizer("owner/model"),
        lambda: storage.read_model("hf://owner/model/a.ckpt"),
    ],
    ids=["data", "tokenizer", "model"],
)
def test_a_refusal_is_final_and_a_long_outage_is_not(hub, pauses, monkeypatch, fetch):
    monkeypatch.setenv("SFLM_JAX_RETRY_SECONDS", "1")
    for status in (401, 403, 404):
        hub.fault = lambda *_, status=status: status
        with pytest.raises(UserError, match="from the hub"):
            fetch()
    assert not pauses
    hub.fault = lambda *_: 503
    with pytest.raises(TransientError, match="503"):
        fetch()


def test_an_export_is_not_taken_as_damaged_while_the_hub_cannot_list_it(hub, pauses):
    export = ROOT / "tests" / "formats" / "1" / "export"
    hub.files = {file.name: file.read_bytes() for file in export.iterdir()}
    hub.fault = lambda _, path: 503 if "/api/" in path and not pauses else None
    assert storage.read_model("hf://owner/model").step == 4


def test_a_bucket_that_breaks_off_in_a_file_may_be_tried_again(bucket, monkeypatch):
    class Broken(io.BytesIO):
        def read(self, *_):
            raise ConnectionResetError("reset by peer")

        read1 = readinto = readline = read

    monkeypatch.setattr(bucket, "_open", lambda path, **_: Broken(bucket.objects[path]))
    for name in ("1.jsonl.gz", "2.parquet", "deep/3.txt"):
        with pytest.raises(TransientError, match=f"gs://b/corpus/{name}"):
            initials(f"gs://b/corpus/{name}")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("corpus", "abcde"),
        ("corpus/", "abcde"),
        ("corpus/2.parquet", "cd"),
        ("corpus/0[draft].txt", "a"),
        ("corpus/*", "abcdr"),
        ("**/*.txt", "zae"),
        ("corpus/.hidden", "h"),
    ],
)
def test_a_bucket_is_read_like_a_disk(bucket, tmp_path, path, expected):
    not_data = "tok/tokenizer.json tok/vocab.txt run/run.json run/metrics.jsonl run/notes.txt"
    bucket.objects |= {f"b/corpus/{name}": b"x" for name in not_data.split()}
    for name, content in bucket.objects.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert initials(f"gs://b/{path}") == initials(f"{tmp_path}/b/{path}") == expected


def test_only_a_replaced_object_is_prepared_again(bucket, prepare):
    first = prepare("gs://b/corpus")
    bucket.objects["b/corpus/README.md"] = b"A new card."
    assert prepare("gs://b/corpus").directory == first.directory
    bucket.objects["b/corpus/deep/3.txt"] = b"f"
    assert prepare("gs://b/corpus").fingerprint != first.fingerprint


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent*", "There is no file at gs://b/absent"),
        ("a.txt", "gs://b/a.txt is not UTF-8"),
        ("a.parquet", "Cannot read gs://b/a.parquet as Parquet"),
    ],
)
def test_a_bad_object_is_named_with_its_fault(bucket, name, message):
    bucket.objects |= {"b/a.txt": b"caf\xe9 ", "b/a.parquet": b"PAR1"}
    with pytest.raises(UserError, match=f"^{message}"):
        initials(f"gs://b/{name}")


@pytest.mark.parametrize("step", ["ls", "_open"])
def test_a_bucket_that_refuses_is_explained(bucket, monkeypatch, step):
    def refuse(*args, **options):
        raise Exception("Anonymous caller, 401")

    monkeypatch.setattr(bucket, step, refuse)
    with pytest.raises(UserError, match=r"Cannot read gs://b/corpus.*401.*credentials"):
        initials("gs://b/corpus")


def test_a_tfds_builder_is_prepared_and_read_without_tensorflow(prepare, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)

    class TinyCorpus(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples("abé"), "test": self._generate_examples("z")}

        def _generate_examples(self, letters):
            for letter in letters:
                yield letter, {"text": letter * 39}

    assert sorted(initials("tfds://tiny_corpus")) == ["a", "b", "é"]
    train, test = prepare("tfds://tiny_corpus"), prepare("tfds://tiny_corpus:1.0.0@test")
    assert (len(train.train), len(test.train)) == (18, 4)
    assert test.codec.decode(test.train.take([0]).tokens[0]) == "z" * 8
    for path in ("tfds://tiny_corpus@absent", "tfds://absent_corpus"):
        with pytest.raises(UserError, match=f"Cannot load {path}"):
            prepare(path)
    assert "tensorflow" not in sys.modules


def test_without_tfds_the_message_names_the_extra(prepare, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(UserError, match=r"pip install '\.\[tfds\]'"):
        prepare("tfds://gsm8k")
