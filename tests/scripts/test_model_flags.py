"""How `worker`, `serve` and `doctor` read several models."""

from unittest import mock

import pytest
from typer.testing import CliRunner

from towline.scripts.app import app
from towline.scripts.console import CommandError


def serve(*arguments, **env):
    """The flags that it would give its workers."""
    with mock.patch("towline.scripts.processes.local_cluster.run_cluster") as run_cluster:
        result = CliRunner().invoke(app, ["serve", "--port", "0", *arguments], env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return run_cluster.call_args.args[2].flags


def test_a_variable_holds_one_value_whatever_spaces_are_in_it():
    flags = serve(TOWLINE_MODEL="my models/one", TOWLINE_SERVED_NAME="the one", TOWLINE_DRAFT_MODEL="a small one")
    assert [flags[name] for name in ("model", "served_name", "draft_model")] == [
        ["my models/one"],
        ["the one"],
        ["a small one"],
    ]


def test_models_on_the_command_line_replace_the_variables():
    assert serve("my", "models", TOWLINE_MODEL="my models")["model"] == ["my", "models"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve", "a", "b", "--served-name", "x"], "--served-name has 1 value for 2 models"),
        (["worker", "--model", "a", "--revision", "x", "--revision", "y"], "--revision has 2 values for 1 model."),
        (["worker", "--model", "a", "--model", "b", "--draft-model", "x"], "--draft-model '' skips a model"),
        (["worker", "--model", "a", "--model", "b", "--layers", "0:2"], "--layers fits only one model"),
        (["doctor", "--model", "a", "--model", "b", "--layers", "0:2"], "--layers fits only one model"),
        (["doctor", "--channel", "distributed", "--encrypt"], "need the inline channel"),
        (["serve", "a", "--channel", "distributed", "--activation-bits", "8"], "need the inline channel"),
        (["serve", "a", "a"], "Two models would be served as a"),
        (["serve", "a", "b", "--served-name", "b", "--served-name", ""], "Two models would be served as b"),
        (["serve", "a", ""], "name is empty"),
    ],
)
def test_flags_that_do_not_pair_up_are_refused_before_anything_starts(arguments, words):
    with pytest.raises(CommandError, match=words):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
