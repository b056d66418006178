import subprocess
import sys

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
