from ...comm.http import DEFAULT_URL
from ..display.plain import one_line
from ..flags.options import Coordinator
from ..flags.secrets import ApiKeyFile, CaFile, read_api_key


def stop(coordinator: Coordinator = DEFAULT_URL, api_key_file: ApiKeyFile = None, ca_file: CaFile = None) -> None:
    """Stop every worker. The coordinator keeps unfinished jobs for the next ones."""
    from ...client.routes import Routes

    workers = Routes(coordinator, api_key=read_api_key(api_key_file), ca_file=ca_file).stop_workers()
    print(f"Told to stop: {one_line(', '.join(workers))}" if workers else "There are no workers to stop.")
