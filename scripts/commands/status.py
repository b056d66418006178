from typing import Annotated

import typer

from ...comm.http import DEFAULT_URL
from ..flags.options import AsJson, Coordinator
from ..flags.secrets import ApiKeyFile, CaFile, read_api_key


def status(
    job: Annotated[str | None, typer.Argument(help="A job's id, to see it in full.", show_default=False)] = None,
    coordinator: Coordinator = DEFAULT_URL,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date, until Ctrl-C or JOB ends.")] = False,
    as_json: AsJson = False,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show the load, the pipelines and the jobs, or one job."""
    import json

    from ...client.routes import Routes
    from ..display.cluster_report import ClusterReport
    from ..display.job_report import JobReport
    from ..display.tables import show
    from ..display.watch import Report, watch_reports

    # No patience: a watch reports an outage rather than wait in silence.
    routes = Routes(coordinator, patience=0, api_key=read_api_key(api_key_file), ca_file=ca_file)

    def fetch() -> Report:
        return ClusterReport.fetch(routes) if job is None else JobReport(routes.job(job))

    if watch:
        raise typer.Exit(watch_reports(fetch, as_json))
    if as_json:
        print(json.dumps(fetch().data, indent=2))
    else:
        show(fetch().view())
