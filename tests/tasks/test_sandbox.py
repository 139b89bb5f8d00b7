import socket
import subprocess
import sys

import pytest

from sflm_jax.errors import UserError
from sflm_jax.tasks.pairs import sandbox


def run(*scripts, seconds=5.0):
    return sandbox.run(scripts, seconds=seconds)


def test_files_cannot_be_read_listed_written_or_imported(tmp_path):
    (secret := tmp_path / "secret.py").write_text("value = 7")
    outcomes = run(
        f"open({str(secret)!r}).read()",
        f"open({str(secret)!r}, 'w').write('x')",
        f"import os\nos.listdir({str(tmp_path)!r})",
        f"import pathlib\npathlib.Path({str(tmp_path / 'new')!r}).write_text('x')",
        f"import os\nos.system('touch {tmp_path}/new')",
        f"import os\nos.chdir({str(tmp_path)!r})\nimport secret",
    )
    assert all(outcome.error for outcome in outcomes)
    assert list(tmp_path.iterdir()) == [secret]
    assert secret.read_text() == "value = 7"


def test_the_environment_cannot_be_read(monkeypatch):
    monkeypatch.setenv("SANDBOX_TEST", "hidden")
    outcomes = run("import os\nos.environ['SANDBOX_TEST']", "import os\nos.getenv('SANDBOX_TEST')")
    assert "hidden" not in repr(outcomes)


def test_the_network_cannot_be_reached():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = f"import socket\nsocket.create_connection({listener.getsockname()}).close()"
        assert run(script)[0].error
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("script", "seconds", "error"),
    [
        ("while True: pass", 0.5, "time"),
        ("while True:\n try:\n  while True: pass\n except BaseException: pass", 0.5, "time"),
        ("(7**20_000_000) ** 2", 0.5, "time"),  # One long operation: the worker is killed.
        ("9**9**9", 5, "MemoryError"),
        ("[0] * 10**10", 5, "MemoryError"),
        ("a = []\nwhile True: a.append([0] * 10**5)", 5, "MemoryError"),
        ("def f(): f()\nf()", 5, "RecursionError"),
        ("while True: print('x' * 10**5)", 1, "MemoryError"),
        ("raise ValueError('x' * 10**6)", 5, "ValueError"),
        ("raise SystemExit", 5, "SystemExit"),
        ("raise KeyboardInterrupt", 5, "KeyboardInterrupt"),
        ("import os\nos._exit(0)", 5, "AttributeError"),
    ],
)
def test_a_runaway_fails_alone(script, seconds, error, monkeypatch, capfd):
    monkeypatch.setattr(sandbox, "MAX_WORKERS", 1)  # So that its neighbours share its worker.
    before, runaway, after = run("6 * 7", script, "len([0] * 10**4)", seconds=seconds)
    assert (before.value, after.value) == (42, 10**4)
    assert error in runaway.error
    assert len(runaway.error) <= sandbox.ERROR_CHARACTERS
    assert not capfd.readouterr().out


def test_scripts_share_no_state(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_WORKERS", 1)
    assert "NameError" in run("x = 1", "x")[1].error


def test_sleep_is_skipped_and_chance_repeats():
    first, second = run(*["import random, time\ntime.sleep(3600)\nrandom.random()"] * 2)
    assert first.error is None
    assert first == second


@pytest.mark.slow
def test_an_unguarded_script_with_jax_and_an_event_loop_running_can_use_it(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import asyncio, jax.numpy as jnp\n"
        "from sflm_jax.tasks.pairs import sandbox\n"
        "print(jnp.ones(3).sum())\n"
        "async def cell(): print(sandbox.run(['6 * 7'], seconds=5)[0].value)\n"
        "asyncio.run(cell())\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["3.0", "42"]
    assert "fork" not in done.stderr


def test_a_missing_worker_is_an_error_and_not_a_wrong_answer(monkeypatch, tmp_path):
    monkeypatch.setenv("MONTY_BIN", str(tmp_path / "absent"))
    with pytest.raises(UserError, match="pydantic-monty"):
        run("1")
