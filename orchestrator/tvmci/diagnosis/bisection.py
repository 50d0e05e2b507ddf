"""`bisect`: searches the releases or commits between a good and a bad toolchain for the first bad one."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from tvmci.analysis.bisection import choose_next_index
from tvmci.analysis.pairs import ResultPair
from tvmci.common.text import format_count, to_single_line
from tvmci.diagnosis.guards import get_bisection_source
from tvmci.diagnosis.rerunner import JobRerunner
from tvmci.diagnosis.revision_judge import RevisionJudge
from tvmci.model.comparison import Verdict
from tvmci.model.diagnosis import Bisection, BisectionStep, StepVerdict
from tvmci.model.side import BySide, Side
from tvmci.model.toolchain import ToolchainInfo, ToolchainSource
from tvmci.model.track import Revision, abbreviate_revision
from tvmci.planning.revisions import list_revisions_between
from tvmci.planning.toolchains import get_source_at_revision
from tvmci.reports.changes import describe_change

_MAX_LOGGED_REASON_LENGTH = 120
_logger = logging.getLogger(__name__)


async def bisect_comparison(
    rerunner: JobRerunner,
    pair: ResultPair,
    *,
    toolchains: BySide[ToolchainInfo],
    budget_s: float | None,
    earlier: Bisection | None,
    on_progress: Callable[[Bisection], None],
) -> Bisection:
    """Find the first revision that has the regression of `pair`, whose sides ran on `toolchains`.

    If `earlier` is unfinished, its steps are not repeated. `on_progress` is given the unfinished bisection
    before each new step. Raises `UsageError` unless the base's revision comes before the head's.
    """
    install_spec = get_bisection_source(rerunner.sources).spec.install
    good, bad = (str(info.commit if install_spec.kind == "git" else info.version) for info in toolchains)
    revisions = await list_revisions_between(install_spec, good, bad)
    verdict = pair.change.verdict
    if verdict not in (Verdict.BROKE, Verdict.SLOWER) and not pair.dropped_kernels:
        return Bisection(
            problem=f"BAD is not worse than GOOD: the verdict is {verdict} ({describe_change(pair)})"
        )

    # The last revision stands for BAD's own toolchain, whose version the package index may lack.
    judge = RevisionJudge(
        rerunner, pair, good_revision=revisions[0].name, bad_revision=revisions[-1].name, budget_s=budget_s
    )
    if judge.is_timed:
        await judge.remember_ends()
    return await search_revisions(
        revisions,
        judge.judge_revision,
        should_recheck=not judge.is_timed,
        earlier_steps=earlier.steps if earlier and not earlier.is_finished else None,
        on_progress=on_progress,
    )


async def search_revisions(
    revisions: Sequence[Revision],
    judge_revision: Callable[[str], Awaitable[BisectionStep]],
    *,
    should_recheck: bool,
    earlier_steps: Sequence[BisectionStep] | None = None,
    on_progress: Callable[[Bisection], None],
) -> Bisection:
    """Bisect `revisions`, of which the first is good and the last is bad.

    With `should_recheck`, the bad end and the last good revision are judged a second time, to detect an
    intermittent failure. `earlier_steps` are those of an interrupted search, or None for a new one.
    """
    if should_recheck and earlier_steps is None:
        recheck = await judge_revision(revisions[-1].name)
        if recheck.verdict is not StepVerdict.BAD:
            return Bisection(problem=f"BAD does not fail in the same way every time: {recheck.reason}")

    known_steps = {step.revision: step for step in earlier_steps or ()}
    good_index = 0
    bad_index = len(revisions) - 1
    skipped_indices: set[int] = set()
    steps: list[BisectionStep] = []
    while (index := choose_next_index(good_index, bad_index, skipped_indices)) is not None:
        step = known_steps.get(revisions[index].name)
        if step is None:
            on_progress(
                replace(_summarize_search(revisions[good_index : bad_index + 1], steps), is_finished=False)
            )
            step = await judge_revision(revisions[index].name)
        steps.append(step)
        match step.verdict:
            case StepVerdict.GOOD:
                good_index = index
            case StepVerdict.BAD:
                bad_index = index
            case StepVerdict.SKIPPED:
                skipped_indices.add(index)
        _log_step(step, remaining_count=bad_index - good_index)

    problem = "the revisions between them could not be judged"
    if should_recheck and good_index > 0:
        recheck = await judge_revision(revisions[good_index].name)
        if recheck.verdict is not StepVerdict.GOOD:
            good_index = 0
            problem = "the failure comes and goes, so a revision that passed may be bad"
    return _summarize_search(revisions[good_index : bad_index + 1], steps, problem)


def narrow_to_bisected_range(rerunner: JobRerunner, bisection: Bisection | None) -> JobRerunner:
    """Move the sides to the revisions on either side of the regression, so that no other change shows."""
    if not (bisection and bisection.last_good and bisection.steps):
        return rerunner
    tried_revisions = {step.revision for step in bisection.steps}

    def get_source(revision: str, side: Side) -> ToolchainSource:
        if revision in tried_revisions:
            return get_source_at_revision(get_bisection_source(rerunner.sources), revision)
        return rerunner.sources[side]

    return rerunner.with_sources(
        base=get_source(bisection.last_good, Side.BASE), head=get_source(bisection.remaining[-1], Side.HEAD)
    )


def _summarize_search(
    good_to_bad: Sequence[Revision], steps: Sequence[BisectionStep], problem: str = ""
) -> Bisection:
    """`good_to_bad` spans the newest good and the oldest bad revision. `problem` explains any between."""
    last_good, *candidates = good_to_bad
    bisection = Bisection(
        last_good=last_good.name, remaining=[revision.name for revision in candidates], steps=list(steps)
    )
    if len(candidates) > 1:
        return replace(bisection, problem=problem)
    return replace(bisection, first_bad=candidates[0].name, subject=candidates[0].subject)


def _log_step(step: BisectionStep, remaining_count: int) -> None:
    revision = abbreviate_revision(step.revision)
    reason = step.reason[:_MAX_LOGGED_REASON_LENGTH]
    remaining = format_count(remaining_count, "revision")
    _logger.warning("%s", to_single_line(f"{revision} is {step.verdict}: {reason}; {remaining} left"))
