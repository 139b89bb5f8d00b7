"""Slow and failing hosts, outages, signals and awkward outputs, without any training."""

import contextlib
import errno
import io
import os
import socket
import subprocess
import sys
import types
from unittest import mock

import filelock
import fsspec
import jax
import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem
from gcsfs.retry import validate_response
from support import ROOT

from sflm_jax.errors import TransientError, UserError
from sflm_jax.main import reporting_errors
from sflm_jax.runtime import hosts, retries
from sflm_jax.training import tracker
from sflm_jax.training.logs import Logs, read_metrics

PROGRAM = """
import gc, os, pathlib, signal, sys, threading, time
from sflm_jax.errors import TransientError, UserError
from sflm_jax.main import reporting_errors

def throw(error):
    raise error

def work():
    if len(sys.argv) > 2:
        import jax
        from sflm_jax.runtime import devices, hosts
        hosts.join(sys.argv[2], 2, int(sys.argv[3]))
    exec(sys.argv[1], globals() | locals())

sys.exit(reporting_errors(work, several_hosts=len(sys.argv) > 2))
"""
WAIT = "hosts.wait_for_hosts()"


@contextlib.contextmanager
def running(*arguments, cwd=ROOT, **variables):
    """Runs a line of Python as the command line runs a mode."""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-c", PROGRAM, *arguments]
    with subprocess.Popen(command, cwd=cwd, env=env, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def two_hosts(folder, first, second):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with (
        running(first, address, "0", cwd=folder) as a,
        running(second, address, "1", cwd=folder) as b,
    ):
        errors = [host.communicate(timeout=60)[1].decode() for host in (a, b)]
        return (a.returncode, b.returncode), errors


@pytest.mark.slow
def test_a_host_that_is_still_preparing_is_waited_for_outside_any_time_limit(tmp_path):
    # The second host is busy until the first has its devices, so a late backend would never start.
    early = f"jax.devices(); open('ready', 'w'); {WAIT}; assert os.path.exists('prepared')"
    late = f"""
while not os.path.exists('ready'): time.sleep(0.01)
time.sleep(0.3); open('prepared', 'w'); {WAIT}
jax.config.update('jax_compilation_cache_dir', None)
devices.cache_compilations()
assert jax.config.jax_compilation_cache_dir is None
"""
    statuses, errors = two_hosts(tmp_path, early, late)
    assert statuses == (0, 0), errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("throw(TransientError('503'))", "time.sleep(600)", (75, 75)),
        (WAIT, "throw(UserError('No corpus.'))", (75, 1)),
        (WAIT, "throw(KeyError())", (75, 99)),
        ("time.sleep(0.3); os.kill(os.getpid(), 9)", WAIT, (-9, 75)),
        (
            f"threading.Timer(0.3, os.kill, [os.getpid(), 15]).start(); {WAIT}",
            "time.sleep(600)",
            (143, 75),
        ),
    ],
    ids=["outage", "user error", "bug", "killed", "SIGTERM while waiting"],
)
def test_a_host_that_ends_has_the_other_try_again(tmp_path, first, second, expected):
    statuses, errors = two_hosts(tmp_path, first, second)
    assert statuses == expected, errors
    # The Slurm job takes such a line as final.
    assert ["\nError: " in f"\n{text}" for text in errors] == [status == 1 for status in expected]


@pytest.mark.parametrize(
    ("address", "bound"),
    [("node1:9", False), ("10.0.0.1:9", False), ("127.0.0.1:9", True), ("[::1]:9", True)],
)
def test_the_coordinator_is_bound_only_to_a_loopback_address(monkeypatch, address, bound):
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    monkeypatch.setattr(hosts, "_watcher", mock.Mock())
    hosts.join(address, 2, 0)
    assert initialize.call_args.kwargs["coordinator_bind_address"] == (address if bound else None)


def gcs_error(status):
    with pytest.raises(Exception) as caught:
        validate_response(status, b"Refused.", "b/run")
    return caught.value


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        *((status, 75) for status in (408, 429, 500, 502, 503)),
        *((status, 1) for status in (401, 403, 404)),
        (ConnectionResetError(), 75),
        (ValueError("ABORTED: All 32 retry attempts failed: UNAVAILABLE: 503"), 75),
        (ValueError("PERMISSION_DENIED: Error reading gs://b/run"), 1),
        (OSError(errno.ENOSPC, "No space left on device"), 1),
        (filelock.Timeout("run/.lock"), 1),
    ],
)
def test_one_host_exits_with_75_only_for_a_fault_that_may_pass(fault, expected, wrapped, capsys):
    error = gcs_error(fault) if isinstance(fault, int) else fault

    def work():
        if wrapped:
            raise UserError("Cannot use the work folder.") from error
        raise error

    assert reporting_errors(work) == expected
    assert capsys.readouterr().err.startswith("Error: ") == (expected == 1)


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    clock = types.SimpleNamespace(sleep=taken.append, monotonic=lambda: sum(taken))
    monkeypatch.setattr(retries, "time", clock)
    return taken


def test_retries_back_off_and_end_after_two_minutes(pauses):
    with pytest.raises(TransientError, match=r"Cannot ask \(reset\)"):
        retries.retrying("ask", mock.Mock(side_effect=ConnectionResetError("reset")))
    assert sum(pauses) == pytest.approx(120)
    assert pauses[0] <= 1 and pauses[4] >= 8


def test_logs_reach_a_bucket_that_fails_every_other_request(monkeypatch, pauses):
    class Flaky(MemoryFileSystem):
        protocol, cachable, store, pseudo_dirs, failing = "gs", False, {}, [""], False
        _strip_protocol = staticmethod(
            lambda path: "/" + str(path).removeprefix("gs://").strip("/")
        )

        def _open(self, *args, **options):
            if self.failing and next(turns) % 2:
                raise gcs_error(503)
            return super()._open(*args, **options)

    bucket, turns, run = Flaky(), iter(range(1, 1000)), epath.Path("gs://b/run")
    # The real one looks for credentials on the network as soon as it is made.
    monkeypatch.setattr(fsspec, "filesystem", mock.Mock(side_effect=AssertionError))
    monkeypatch.setitem(sys.modules, "google.cloud.storage", None)
    monkeypatch.setattr(epath.backend.fsspec_backend, "fs", lambda path: bucket)
    with Logs(run, 0) as logs:
        bucket.failing = True
        logs.write(1, {"loss": 2.0})
    bucket.failing = False
    assert pauses and read_metrics(run) == [{"step": 1, "loss": 2.0}]
    (events,) = bucket.find("gs://b/run/tensorboard")
    assert b"loss" in bucket.cat_file(events)


def test_wandb_is_started_again_after_an_outage_but_not_a_refusal(monkeypatch, pauses, tmp_path):
    class CommError(Exception):
        pass

    wandb = mock.MagicMock(Error=CommError)
    wandb.errors.CommError = CommError
    monkeypatch.setitem(sys.modules, "wandb", wandb)

    def start():
        with tracker.open_run("mine", epath.Path(tmp_path), {}, resumed=False):
            pass

    outage, refusal = CommError("Timed out after 90 sec"), CommError("returned error 403")
    for replies, status in [([outage, mock.Mock()], 0), (outage, 75), ([refusal], 1)]:
        wandb.init.side_effect = replies
        assert reporting_errors(start) == status


def test_text_is_printed_as_utf_8_whatever_the_locale(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "cp1252"))
    assert reporting_errors(lambda: print("é 球面 🙂", end="")) == 0
    assert raw.getvalue().decode() == "é 球面 🙂"


def test_a_closed_pipe_ends_the_command_quietly():
    with running("while True: print('line')") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.parametrize(
    "code",
    [
        "gc.callbacks.append(lambda *_: signal.raise_signal(2)); gc.collect(); print('went on')",
        "try: signal.raise_signal(2)\nexcept BaseException: raise ImportError",
        "try: signal.raise_signal(2)\nexcept BaseException: time.sleep(600)",
        "import atexit; atexit.register(os.abort); signal.raise_signal(2)",
    ],
    ids=["in a collection", "in an import", "caught", "before a clean-up that crashes"],
)
def test_ctrl_c_is_never_lost(code):
    with running(code) as process:
        assert (process.communicate(timeout=30), process.returncode) == ((b"", b""), 130)
