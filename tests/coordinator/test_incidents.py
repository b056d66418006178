from sqlalchemy import text

from tests.support.world import World


def come_and_go(world, id, farewell="bye"):
    world.now += 1
    world.join(id)
    world.say(id, detail=farewell)
    world.core.leave(world.reports[id])


def test_the_latest_incidents_outlive_a_restart_and_no_more_are_stored(engine):
    world = World(engine)
    for number in range(23):
        come_and_go(world, f"w{number}", "nul \0 and 🙂" + "." * 10_000)
    before = list(world.core.incidents)
    world.restart()
    assert list(world.core.incidents) == before
    assert [(each.time, each.message.split()[1]) for each in before] == [(n + 1, f"w{n}") for n in range(3, 23)]
    with engine.connect() as db:
        assert tuple(db.execute(text("SELECT count(*), max(length(message)) < 5000 FROM incidents")).one()) == (
            20,
            True,
        )


def test_a_worker_goes_even_if_the_incident_cannot_be_stored(engine):
    world = World(engine)
    with engine.begin() as db:
        db.execute(text("DROP TABLE incidents"))
    come_and_go(world, "a")
    assert (world.core.members.workers, [each.message for each in world.core.incidents]) == ({}, ["Worker a left: bye"])
