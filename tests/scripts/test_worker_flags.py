"""How the commands that take a worker's options read its models and its backend."""

from contextlib import ExitStack
from unittest import mock

import pytest
from typer.testing import CliRunner

from towline.scripts.app import app
from towline.scripts.console import CommandError
from towline.scripts.flags.worker import parse_flags
from towline.scripts.launchers import startup
from towline.scripts.processes.children import Command


def serve(*arguments, **env):
    """The flags that it would give its workers."""
    with mock.patch("towline.scripts.processes.cluster.run_cluster") as run_cluster:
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


@pytest.mark.parametrize(
    ("backend", "given", "device"),
    [
        ("auto", "auto", "auto"),
        ("reference", "auto", "auto"),
        ("reference", "cuda:1", "cuda:1"),
        ("cpu", "auto", "cpu"),
        ("cpu", "cpu", "cpu"),
        ("cuda", "auto", "cuda"),
        ("cuda", "cuda:1", "cuda:1"),
    ],
)
def test_a_named_backend_picks_its_kind_of_device(backend, given, device):
    options = parse_flags("towline worker", ["--model", "m", "--backend", backend, "--device", given]).options
    assert (options.backend, options.device) == (backend, device)


@pytest.mark.parametrize("command", ["serve", "plan", "worker --model", "doctor --model", "launch --model"])
@pytest.mark.parametrize(("backend", "device"), [("cpu", "cuda:0"), ("cuda", "cpu")])
def test_a_backend_that_contradicts_the_device_is_refused(command, backend, device):
    arguments = [*command.split(), "m", "--backend", backend, "--device", device]
    with pytest.raises(CommandError, match=f"--backend {backend} cannot run on --device {device}"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_serve_and_launch_pass_the_backend_on(monkeypatch):
    assert serve("m", "--backend", "reference")["backend"] == "reference"
    monkeypatch.setenv("TOWLINE_BACKEND", "reference")
    assert startup.read_worker_spec(["--model", "m"], []).env["TOWLINE_BACKEND"] == "reference"


@pytest.mark.parametrize(("backend", "num_workers"), [("auto", 4), ("reference", 4), ("cuda", 4), ("cpu", 1)])
def test_a_launch_starts_a_worker_for_each_gpu_unless_the_backend_is_cpu(monkeypatch, backend, num_workers):
    monkeypatch.setattr(startup, "_count_gpus", lambda: 4)
    spec = startup.read_worker_spec(["--model", "m", "--backend", backend, "--device", "auto"], [])
    with ExitStack() as stack:
        assert [node.num_workers for node in startup.open_local(spec, None, 1, stack)] == [num_workers]


def test_each_model_has_its_own_adapter():
    options = parse_flags("worker", Command("worker", serve("a", "b", "--adapter", "", "--adapter", "x")).options)
    assert [each.adapter for each in options.for_each_model()] == [None, "x"]


def test_each_model_has_its_own_context():
    assert serve("a", "--max-model-len", "100")["max_model_len"] == ["100"]
    flags = parse_flags("worker", ["--model", "a", "--model", "b", "--max-model-len", "", "--max-model-len", "100"])
    assert [each.max_model_len for each in flags.for_each_model()] == [None, 100]


@pytest.mark.parametrize("text", ["32k", "15", "-1", "1e4"])
def test_a_context_that_is_no_count_of_tokens_is_refused(text):
    result = CliRunner().invoke(app, ["worker", "--model", "a", "--max-model-len", text])
    assert (result.exit_code, "is no context" in result.output) == (2, True)


def test_serve_passes_on_each_models_dialect_and_whose_sampling_settings_to_use():
    flags = serve("a", "b", "--tool-parser", "", "--tool-parser", "hermes", "--generation-config", "model")
    options = parse_flags("worker", Command("worker", flags).options).for_each_model()
    assert [(each.tool_parser, each.uses_recommended) for each in options] == [(None, True), ("hermes", True)]


@pytest.mark.parametrize("command", ["serve", "worker --model", "launch --model"])
def test_an_unknown_dialect_is_refused_with_the_list(command):
    result = CliRunner().invoke(app, [*command.split(), "a", "--tool-parser", "klingon"])
    assert (result.exit_code, "is no dialect" in result.output, "hermes" in result.output) == (2, True, True)


@pytest.mark.parametrize("flag", ["served-name", "revision", "draft-model", "max-model-len", "adapter", "layers"])
def test_a_flag_that_is_about_one_model_is_refused_without_one(flag):
    with pytest.raises(CommandError, match=f"--{flag} .* --model"):
        parse_flags("worker", [f"--{flag}", "64"])


@pytest.mark.parametrize("glob", ["", "a/b/c", "*://host/m", "s3://bucket/../m", "https://me:secret@host/*"])
def test_a_glob_that_could_match_nothing_is_refused(glob):
    with pytest.raises(Exception, match=r"names no path|no user name") as error:
        parse_flags("worker", ["--allow-model", glob])
    assert "secret" not in str(error.value)


def test_a_variable_holds_a_glob_on_each_line(monkeypatch):
    monkeypatch.setenv("TOWLINE_ALLOW_MODEL", "/my models/*\norg/*")
    (options,) = parse_flags("worker", []).for_each_model()
    assert options.allowed.names_path("/my models/a") and options.allowed.names_repository("org/a")
