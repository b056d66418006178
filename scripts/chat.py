from typing import Annotated

from ..comm.http import DEFAULT_URL
from .options import Coordinator, option
from .secrets import ApiKeyFile, CaFile, read_api_key


def chat(
    coordinator: Coordinator = DEFAULT_URL,
    model: Annotated[str | None, option("model", "The model's name, if there are several.", metavar="NAME")] = None,
    system: Annotated[str | None, option("system", "A system prompt.", metavar="TEXT")] = None,
    max_tokens: Annotated[
        int | None, option("max-tokens", "The most tokens in a reply; by default as many as fit.", min=1)
    ] = None,
    temperature: Annotated[
        float | None, option("temperature", "0 takes the likeliest token; 1 by default.", min=0, max=2)
    ] = None,
    seed: Annotated[int | None, option("seed", "Makes sampling repeatable.")] = None,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Talk to a model.

    Ctrl-C stops a reply, /new starts afresh, and Ctrl-D leaves. From a pipe, each line is one message.
    """
    from ..client.routes import Routes
    from .conversation import Conversation, choose_model
    from .dialogue import talk, tell_outage

    routes = Routes(coordinator, on_outage=tell_outage, api_key=read_api_key(api_key_file), ca_file=ca_file)
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    talk(Conversation(routes, choose_model(routes, model), system, options))
