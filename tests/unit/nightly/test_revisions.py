"""The positions of commits on a track."""

from hypothesis import given
from hypothesis import strategies as st

from tvmci.planning.revisions import assign_positions, select_daily_commits
from tvmci_worker.host.toolchains.repository import Commit


def create_history(hashes, hours_apart=1):
    return [
        Commit(hash=commit_hash, timestamp_s=index * hours_apart * 3_600, subject="")
        for index, commit_hash in enumerate(hashes)
    ]


@given(st.integers(1, 20), st.integers(0, 20), st.integers(1, 5), st.data())
def test_commits_that_replace_a_history_come_after_every_night(old_count, kept_count, new_count, data):
    old_hashes = [f"old{index}" for index in range(old_count)]
    old_revisions = assign_positions(create_history(old_hashes), [])
    known = data.draw(st.lists(st.sampled_from(old_revisions), min_size=1, unique=True))
    new_hashes = old_hashes[:kept_count] + [f"new{index}" for index in range(new_count)]

    revisions = assign_positions(create_history(new_hashes), known)

    positions = [revision.position for revision in revisions]
    known_names = {revision.position: revision.name for revision in known}
    assert positions == sorted(set(positions))
    assert positions[-1] > max(known_names)
    assert all(known_names.get(revision.position, revision.name) == revision.name for revision in revisions)
    same_history = create_history([revision.name for revision in revisions])
    assert assign_positions(same_history, [*known, revisions[-1]])[-1].position == positions[-1]


def test_a_backfill_takes_each_days_last_commit_unless_the_day_has_a_night():
    history = assign_positions(create_history("abcdefgh", hours_apart=12), [])
    assert [revision.name for revision in select_daily_commits(history, 2, [])] == list("hfd")
    assert [revision.name for revision in select_daily_commits(history, 9, [history[4]])] == list("hedb")
