import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.command import towline
from towline.scripts.main import main

INTERRUPTED_IMPORT = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, about: event == "import" and about[0] == "typer" and signal.raise_signal(signal.SIGINT))
from towline.scripts.main import main
main()
"""


def test_ctrl_c_while_a_command_is_still_importing_shows_no_traceback():
    done = subprocess.run([sys.executable, "-P", "-c", INTERRUPTED_IMPORT, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")


def test_the_version_is_printed(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["towline", "--version"])
    with pytest.raises(SystemExit) as exit:
        main()
    assert (exit.value.code, capsys.readouterr().out) == (0, f"towline {version('towline')}\n")


@pytest.mark.parametrize(
    "command",
    [
        "status --api-key-file",
        "status --ca-file",
        "worker --invite-file",
        "launch --model any/model --hostfile",
        "plan --memory 1GB",
    ],
)
def test_a_path_in_a_home_that_does_not_exist_is_named_in_an_error(cluster, command):
    outcome = towline(cluster, *command.split(), "~no-such-user/file")
    assert outcome.code == 1
    assert "Error: " in outcome.err and "~no-such-user/file" in outcome.err


def test_the_variables_that_kubernetes_sets_for_a_service_do_not_stop_the_start(cluster, monkeypatch):
    for service in ("TOWLINE", "TOWLINE_WORKER", "TOWLINE_COORDINATOR"):
        link = {"SERVICE_HOST": "127.0.0.9", "SERVICE_PORT": "80", "PORT_80_TCP_PORT": "80", "PORT_80_TCP_PROTO": "tcp"}
        for name, value in (link | dict.fromkeys(["PORT", "PORT_80_TCP"], "tcp://127.0.0.9:80")).items():
            monkeypatch.setenv(f"{service}_{name}", value)
    # Each gets as far as an error that it finds after reading its options, so no fixed port is taken.
    coordinator = cluster.start_command("coordinator", "--tls-cert", "~no-such-user/absent.pem")
    assert "absent.pem" in coordinator.says("Error: ")
    assert "name is empty" in towline(cluster, "worker", "--model", "").err
    monkeypatch.setenv("TOWLINE_WORKER_PORT", "50x")
    assert "Invalid value for '--port'" in towline(cluster, "worker", "--model", "").err
