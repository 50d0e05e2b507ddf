"""`tvmci cluster`"""

import contextlib
import sys
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from tvmci.api.options import (
    DEFAULT_HEAD_PORT,
    DEFAULT_LISTEN_ADDRESS,
    DEFAULT_WORKER_WAIT_TIMEOUT_S,
    MAX_HEAD_PORT,
)
from tvmci.cli.flags import ClusterFlag, DbFlag, JobsFlag, JsonFlag

if TYPE_CHECKING:
    from tvmci.api.clusters import HeadNode, WorkerNode

NameFlag = Annotated[str | None, Option("--name", metavar="NAME", help="Default: the machine's.")]
LabelFlag = Annotated[
    list[str] | None, Option("--label", metavar="LABEL", help="For suites to ask for. Repeats.")
]
ForegroundFlag = Annotated[bool, Option("--foreground", help="Stay, and stop the node on Ctrl-C or SIGTERM.")]


def start_cluster(
    listen: Annotated[
        str, Option(metavar="IP", help="An address of this machine that workers can reach.")
    ] = DEFAULT_LISTEN_ADDRESS,
    port: Annotated[
        int, Option(metavar="N", min=1, max=MAX_HEAD_PORT, help="Ray takes the next one.")
    ] = DEFAULT_HEAD_PORT,
    isolation: Annotated[
        Literal["process", "docker"],
        Option(help="With process, jobs can do all that you can on each worker."),
    ] = "docker",
    patience: Annotated[
        int, Option(metavar="SECONDS", min=0, help="How long a job waits once all its workers have left.")
    ] = DEFAULT_WORKER_WAIT_TIMEOUT_S,
    no_worker: Annotated[bool, Option("--no-worker", help="Run no jobs on the head.")] = False,
    name: NameFlag = None,
    label: LabelFlag = None,
    jobs: JobsFlag = None,
    foreground: ForegroundFlag = False,
    db: DbFlag = None,
    json: JsonFlag = None,
) -> None:
    """Make this machine the head of a cluster, and its first worker."""
    from tvmci.api import clusters
    from tvmci.cli.output import Output
    from tvmci.cli.signals import treat_termination_as_interrupt

    output = Output(json=json)
    with treat_termination_as_interrupt():
        head = clusters.start_cluster(
            listen=listen,
            port=port,
            isolation=isolation,
            patience=patience,
            no_worker=no_worker,
            name=name,
            label=label,
            jobs=jobs,
            db=db,
        )
        output.write_json(
            {
                "address": head.address,
                "name": head.name,
                "join": head.join,
                "token_file": str(head.token_file),
            }
        )
        is_on_terminal = sys.stdout.isatty() and json != "-"
        output.print_lines(_format_head(head, show_token=is_on_terminal))  # a log must not keep the token
        if foreground:
            _stop_node_on_interrupt(head)


def _format_head(head: HeadNode, *, show_token: bool) -> list[str]:
    join_heading = "To add a worker:"
    if head.is_loopback:
        join_heading = "To add a worker on this machine (--listen opens the cluster to others):"
    join_command = head.join
    if show_token:
        join_command = f"TVMCI_TOKEN={head.token_file.read_text()} tvmci cluster join {head.address}"
    return [
        f"The head is at {head.address}. Results go to {head.database_name}.",
        join_heading,
        f"  {join_command}",
        "To run, here or wherever TVMCI_TOKEN has that token:",
        f"  tvmci run builtin:smoke --cluster {head.address}",
    ]


def join_cluster(
    address: Annotated[str, Argument(metavar="ADDRESS", help="The head's. Its token goes in $TVMCI_TOKEN.")],
    name: NameFlag = None,
    label: LabelFlag = None,
    jobs: JobsFlag = None,
    foreground: ForegroundFlag = False,
    json: JsonFlag = None,
) -> None:
    """Make this machine a worker."""
    from tvmci.api import clusters
    from tvmci.cli.output import Output
    from tvmci.cli.signals import treat_termination_as_interrupt

    output = Output(json=json)
    with treat_termination_as_interrupt():
        node = clusters.join_cluster(address, name=name, label=label, jobs=jobs)
        output.write_json({"address": node.address, "name": node.name})
        output.print_lines([f"{node.name} has joined {node.address}. To leave: tvmci cluster stop"])
        if foreground:
            _stop_node_on_interrupt(node)


def _stop_node_on_interrupt(node: WorkerNode) -> None:
    """Block until a signal, or until another command stops `node`."""
    from tvmci.cli.output import print_note

    with contextlib.suppress(KeyboardInterrupt):
        node.wait_for_exit()
    node.stop()
    print_note(f"Stopped {node.name}.")


def show_cluster_status(cluster: ClusterFlag = None, json: JsonFlag = None) -> None:
    """List the workers, their hardware and what they are doing."""
    from tvmci.api.cluster_status import fetch_cluster_status
    from tvmci.cli.output import Output
    from tvmci.reports.listings import format_workers
    from tvmci_worker.node.worker_status import encode_cluster_status

    output = Output(json=json)
    status = fetch_cluster_status(cluster)
    document = encode_cluster_status(status)
    sandbox_kind = "containers" if status.isolation == "docker" else "processes"
    heading = f"The cluster at {status.address} runs jobs in {sandbox_kind}."
    output.write_json(document)
    output.print_lines([heading, *format_workers(document["workers"])])


def stop_cluster(
    name: Annotated[str | None, Option("--name", metavar="NAME", help="Only this node.")] = None,
    json: JsonFlag = None,
) -> None:
    """Stop the nodes that tvmci started on this machine. Their runs can be resumed."""
    from tvmci.api import clusters
    from tvmci.cli.output import Output

    output = Output(json=json)
    names = clusters.stop_cluster(name=name)
    output.write_json({"stopped": names})
    output.print_lines([f"Stopped {', '.join(names)}." if names else "No node is running here."])
