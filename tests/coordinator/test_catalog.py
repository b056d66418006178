"""Which workers may share a model's name."""

import pytest
from msgspec.structs import replace

from tests.support.messages import make_metadata, make_profile, make_worker
from tests.support.scratch_store import scratch_store
from tests.support.world import World
from towline.comm.messages import Identity, ModelStatus, Report
from towline.coordinator.errors import ApiError
from towline.coordinator.protocol.model import RegisteredModel

SERVED = Identity(config="c", tokenizer="t", code=None, weights="w", source="folder")
FLOAT32 = {"dtype": "float32"}


@pytest.fixture
def world(tmp_path):
    with scratch_store(tmp_path) as engine:
        yield World(engine)


def join(world, id, alias=None, context=512, parser=None, **changes):
    """A worker whose identity differs so from `SERVED`. As a real one does, it sends its metadata only if asked."""
    identity, info = replace(SERVED, **changes), make_worker(id)
    world.core.join(info)
    world.reports[id] = Report(worker=id, incarnation=info.incarnation, serial=0, state="starting")
    alias = alias and f"fp_{replace(identity, **alias)}"
    context = identity.max_model_len or context
    metadata = make_metadata(fingerprint=f"fp_{identity}", identity=identity, context_limit=context, tool_parser=parser)
    status = ModelStatus(
        f"fp_{identity}", make_profile(), alias=alias, context_limit=context, settings=metadata.settings
    )
    world.say(id, state="spare", model_statuses={"m": status})
    upload_if_asked(world, id, metadata)
    for each in [id, *world.core.members.workers[id].peers]:
        world.probe(each)
    return metadata


def upload_if_asked(world, id, metadata):
    if world.core.catalog.missing_metadata(world.core.members.workers[id]):
        world.core.add_model(world.reports[id], RegisteredModel("m", metadata, world.now))


def parser_of(world):
    return world.core.catalog.models["m"].metadata.tool_parser


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": "x"}, "with other weights. Give both the same revision"),
        ({"config": "x", "weights": "x"}, "with other weights and another config."),
        ({"tokenizer": "x"}, "with another tokenizer or chat template."),
        ({"code": "x"}, "with other code (--trust-remote-code)."),
        ({"source": "Hub", "weights": "x"}, "with other weights."),
        ({"source": "bucket", "weights": "x"}, "weights in a bucket cannot be compared with a folder's"),
        ({"adapter": "x"}, "with no adapter. Give both the same --adapter"),
        ({"dtype": "bfloat16"}, "with the default precision, and this one has --dtype bfloat16."),
        ({"quantize": "int8", "activation_bits": 8}, "this one has --quantize int8 --activation-bits 8."),
    ],
)
def test_a_refusal_says_what_differs(world, changes, message):
    join(world, "a")
    with pytest.raises(ApiError, match="Worker a serves m") as refusal:
        join(world, "b", **changes)
    assert message in str(refusal.value)
    assert world.layouts() == []


def test_a_worker_that_finds_an_adapters_folder_overwritten_is_told_so(world):
    join(world, "a", adapter="step 1")
    with pytest.raises(ApiError, match=r"with an earlier save of this one. To serve the new one, stop all"):
        join(world, "b", adapter="step 2", tokenizer="the trainer's")


@pytest.mark.parametrize("order", [("cpu", "gpu"), ("gpu", "cpu")])
def test_a_cpu_shares_a_pipeline_with_a_gpu_that_asked_for_float32_and_a_default_gpu_then_cannot(world, order):
    for id in order:
        join(world, id, **({"alias": FLOAT32} if id == "cpu" else FLOAT32))
    assert [len(layout) for layout in world.layouts()] == [2]
    assert world.core.catalog.models["m"].metadata.identity.dtype == "float32"
    with pytest.raises(ApiError, match="with --dtype float32, and this one has the default precision"):
        join(world, "default", alias={"dtype": "bfloat16"})


def test_a_default_gpu_shares_a_pipeline_with_a_default_cpu(world):
    join(world, "cpu", alias=FLOAT32)
    join(world, "gpu", alias={"dtype": "bfloat16"})
    assert [len(layout) for layout in world.layouts()] == [2]


def test_the_fingerprint_of_a_running_pipeline_never_changes(world):
    for id in "ab":
        join(world, id, alias=FLOAT32)
    with pytest.raises(ApiError, match="this one has --dtype float32"):
        join(world, "gpu", **FLOAT32)


def test_metadata_of_the_first_release_is_replaced_though_the_store_lists_its_pipeline(world):
    for id in ("old-0", "old-1"):
        world.join(id, fingerprint="0123456789abcdef" * 2)
    world.obey("old-0", "old-1")
    world.restart()
    assert [[id for id, _ in layout] for layout in world.layouts()] == [["old-0", "old-1"]]
    for id in "ab":
        join(world, id)
    world.wait(20, alive="ab")
    assert [sorted(id for id, _ in layout) for layout in world.layouts()] == [["a", "b"]]
    world.restart()
    assert world.core.catalog.models["m"].metadata.identity == SERVED


def test_new_weights_wait_for_a_killed_worker_to_be_lost_and_are_not_refused(world):
    join(world, "a")
    world.core.members.disconnect(world.reports["a"], world.now)
    with pytest.raises(ApiError, match="may be gone soon") as raised:
        join(world, "b", weights="x")
    assert raised.value.problem.status == 503
    world.wait(4, alive="b")
    join(world, "b", weights="x")
    assert world.core.catalog.models["m"].metadata.identity.weights == "x"


def test_workers_with_different_contexts_are_told_to_agree(world):
    join(world, "a", max_model_len=100)
    words = "with a context of 100 tokens, and this one has 200. Give both the same --max-model-len"
    with pytest.raises(ApiError, match=words):
        join(world, "b", max_model_len=200)


@pytest.mark.parametrize("earlier", [{"max_model_len": 100}, {"context": 100}], ids=["by the flag", "by a release"])
def test_a_stored_context_gives_way_to_that_of_the_next_workers(world, earlier):
    join(world, "a", **earlier)
    world.restart()
    world.wait(20, alive="")
    join(world, "b")
    world.restart()
    assert world.core.catalog.models["m"].metadata.context_limit == 512


@pytest.mark.parametrize(("earlier", "later"), [(None, "hermes"), ("hermes", None)])
def test_stored_settings_give_way_to_those_of_the_next_workers(world, earlier, later):
    join(world, "a", parser=earlier)
    world.restart()
    join(world, "a", parser=later)
    world.restart()
    assert parser_of(world) == later


def test_workers_with_other_settings_share_a_pipeline_and_the_first_hold_until_no_worker_has_them(world):
    join(world, "a", parser="hermes")
    other = join(world, "b", parser="mistral")
    assert [len(layout) for layout in world.layouts()] == [2]
    (warning,) = world.core.catalog.overruled(world.core.members.workers["b"])
    assert "Workers b and a differ in --tool-parser" in warning
    world.restart()
    world.say("b")  # it is heard from first
    world.core.add_model(world.reports["b"], RegisteredModel("m", other, world.now))
    assert (parser_of(world), world.core.catalog.missing_metadata(world.core.members.workers["b"])) == ("hermes", None)
    world.core.leave(world.reports["a"])
    upload_if_asked(world, "b", other)
    join(world, "a", parser="hermes")
    assert parser_of(world) == "mistral"


def test_settings_from_a_worker_that_serves_under_its_alias_leave_the_fingerprint(world):
    served = join(world, "gpu", **FLOAT32)
    other = join(world, "cpu", alias=FLOAT32, parser="hermes")
    world.core.leave(world.reports["gpu"])
    upload_if_asked(world, "cpu", other)
    assert world.core.catalog.models["m"].metadata == replace(served, tool_parser="hermes")
