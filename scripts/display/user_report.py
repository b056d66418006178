"""`towline status` with a user's key: the models, and that user's own jobs."""

from rich.console import Group, RenderableType
from rich.text import Text

from ...client.records import Json, read_job
from ...client.routes import Routes
from ..console import escape_line
from .job_report import RECENT_JOBS, counts_line, job_lines, jobs_table
from .tables import table


class UserReport:
    exit_code: int | None = None
    active = False

    def __init__(self, data: Json) -> None:
        self.data = data
        self._models = {model["id"]: "served" if model["served"] else "no workers" for model in data["models"]}
        self._jobs = [read_job(view) for view in data["recent_jobs"]]

    @classmethod
    def fetch(cls, routes: Routes) -> "UserReport":
        jobs = {"jobs": routes.job_counts(), "recent_jobs": routes.jobs(RECENT_JOBS)["data"]}
        return cls({"user": routes.user(), "models": routes.models(), **jobs})

    def view(self) -> RenderableType:
        heading = Text(escape_line(f"User {self.data['user']}. Workers and load need an operator's key."))
        models = table(("MODEL", "STATE"), self._models.items()) if self._models else Text("No models yet.")
        jobs = [jobs_table(self._jobs)] if self._jobs else []
        return Group(heading, Text(), models, Text(), Text(f"Your jobs: {counts_line(self.data['jobs'])}"), *jobs)

    def lines(self) -> dict[str, str]:
        models = {f"model {name}": f"model {name}: {state}" for name, state in self._models.items()}
        return models | job_lines(self._jobs) | {"jobs": f"jobs: {counts_line(self.data['jobs'])}"}

    def measurements(self) -> list[str]:
        return []
