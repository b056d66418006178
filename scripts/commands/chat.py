from typing import Annotated

from ...comm.http import DEFAULT_URL
from ..flags.options import Coordinator, ModelName, Seed, Temperature, option
from ..flags.secrets import ApiKeyFile, CaFile, read_api_key


def chat(
    coordinator: Coordinator = DEFAULT_URL,
    model: ModelName = None,
    system: Annotated[str | None, option("system", "A system prompt.", metavar="TEXT")] = None,
    max_tokens: Annotated[
        int | None, option("max-tokens", "The most tokens in a reply; by default as many as fit.", min=1)
    ] = None,
    temperature: Temperature = None,
    seed: Seed = None,
    api_key_file: ApiKeyFile = None,
    ca_file: CaFile = None,
) -> None:
    """Talk to a model.

    Ctrl-C stops a reply, /new starts afresh, and Ctrl-D leaves. From a pipe, each line is one message.
    """
    from ...client.routes import Routes
    from ..chatting.conversation import Conversation, choose_model
    from ..chatting.dialogue import talk, tell_outage

    routes = Routes(coordinator, on_outage=tell_outage, api_key=read_api_key(api_key_file), ca_file=ca_file)
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    talk(Conversation(routes, choose_model(routes, model), system, options))
