"""The JSON in which the parts of a run are stored.

These keys are a format, apart from the model's field names. Row ids and a night's request key are hashes of
this JSON, so a changed key or value would split every series. Give a new key a default, and leave it out
while it has that default.
"""

import json

from tvmci.model.comparison import ComparisonKind, ComparisonSpec
from tvmci.model.job import JobSettings, Pipeline, TargetMap, Workload
from tvmci.model.pytest_project import PytestProject
from tvmci.model.toolchain import ToolchainInfo, ToolchainSpec
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.json_codec import JsonObject
from tvmci_worker.protocol.resources import Board, Device, Inventory, Limits, ResourceRequest
from tvmci_worker.protocol.toolchain import InstallSpec
from tvmci_worker.protocol.workload import DataSetFiles


def get_workload_definition(workload: Workload) -> JsonObject:
    """Return what, with its name, identifies `workload`. Where its files were read does not count."""
    data_sets = [
        {"name": data_set.name, "inputs": data_set.inputs, "outputs": data_set.outputs}
        for data_set in workload.data_sets
    ]
    return {
        "kind": workload.kind,
        "main": workload.main_path,
        "digests": workload.digests,
        "data_sets": data_sets,
        "dims": workload.dims,
        "symbolic": workload.is_symbolic,
        "params": workload.params,
        "seed": workload.seed,
    }


def encode_workload(workload: Workload) -> JsonObject:
    return {
        "name": workload.name,
        **get_workload_definition(workload),
        "paths": workload.paths,
        "problem": workload.read_error,
        "calls": workload.call_names,
        "call": workload.call_name,
    }


def decode_workload(stored: JsonObject) -> Workload:
    data_sets = [
        DataSetFiles(name=data_set["name"], inputs=data_set["inputs"], outputs=data_set["outputs"])
        for data_set in stored["data_sets"]
    ]
    return Workload(
        name=stored["name"],
        kind=stored["kind"],
        main_path=stored["main"],
        digests=stored["digests"],
        paths=stored["paths"],
        data_sets=data_sets,
        dims=stored["dims"],
        is_symbolic=stored.get("symbolic", False),
        params=stored["params"],
        seed=stored["seed"],
        read_error=stored["problem"],
        call_names=stored.get("calls", []),
        call_name=stored.get("call"),
    )


def encode_target(target: TargetMap) -> JsonObject:
    """Of the target's `resources`, this keeps the hardware. The other fields are set for each task."""
    resources = target.resources
    return {
        "text": target.text,
        "map": target.definition,
        "build_only": target.is_build_only,
        "needs": {
            "arch": resources.arch,
            "cpu_features": resources.cpu_features,
            "devices": resources.devices,
            "cpu_model": resources.cpu_model,
        },
        "board": _encode_board(target.board) if target.board else None,
    }


def decode_target(stored: JsonObject) -> TargetMap:
    hardware = stored["needs"]
    resources = ResourceRequest(
        arch=hardware["arch"],
        cpu_features=hardware["cpu_features"],
        devices=hardware["devices"],
        cpu_model=hardware["cpu_model"],
    )
    return TargetMap(
        text=stored["text"],
        definition=stored["map"],
        is_build_only=stored["build_only"],
        resources=resources,
        board=_decode_board(stored["board"]) if stored.get("board") else None,
    )


def _encode_board(board: Board) -> JsonObject:
    return {"tracker": board.tracker, "key": board.key, "linker": board.linker, "deploy": board.deploy}


def _decode_board(stored: JsonObject) -> Board:
    return Board(
        tracker=stored["tracker"], key=stored["key"], linker=stored["linker"], deploy=stored["deploy"]
    )


def get_pipeline_definition(pipeline: Pipeline) -> JsonObject:
    """Return what, with its name, identifies `pipeline`. It has no key whose value is None or `{}`."""
    definition = {
        "passes": pipeline.passes,
        "skip": pipeline.skip,
        "then_default": pipeline.then_default,
        "exec_mode": pipeline.exec_mode,
        "imports": pipeline.imports,
        "function": pipeline.function,
        "args": pipeline.args,
        "opt_level": pipeline.opt_level,
        "config": pipeline.config,
        "database": pipeline.database,
        "dlight": pipeline.dlight,
        "folder": pipeline.directory,
        "digests": pipeline.digests,
    }
    return {key: value for key, value in definition.items() if value is not None and value != {}}


def encode_pipeline(pipeline: Pipeline) -> JsonObject:
    return {
        "name": pipeline.name,
        **get_pipeline_definition(pipeline),
        "args": pipeline.args,  # the definition does not tell an empty table from none
        "config": pipeline.config,
        "files": pipeline.files,
        "paths": pipeline.paths,
    }


def decode_pipeline(stored: JsonObject) -> Pipeline:
    return Pipeline(
        name=stored["name"],
        passes=stored["passes"],
        skip=stored["skip"],
        then_default=stored["then_default"],
        exec_mode=stored["exec_mode"],
        imports=stored.get("imports"),
        function=stored.get("function"),
        args=stored.get("args"),
        opt_level=stored.get("opt_level"),
        config=stored.get("config"),
        database=stored.get("database"),
        dlight=stored.get("dlight"),
        files=stored.get("files"),
        directory=stored.get("folder"),
        digests=stored.get("digests", {}),
        paths=stored.get("paths", {}),
    )


def encode_settings(settings: JobSettings) -> JsonObject:
    return {
        "limits": {"timeout_s": settings.limits.timeout_s, "memory_bytes": settings.limits.memory_bytes},
        "threads": settings.thread_count,
        "measure": settings.should_measure,
        "cache": settings.use_cache,
        "rtol": settings.rtol,
        "atol": settings.atol,
        "worker_memory_bytes": settings.worker_memory_bytes,
        "worker_labels": list(settings.worker_labels),
    }


def decode_settings(stored: JsonObject) -> JobSettings:
    limits = stored["limits"]
    return JobSettings(
        limits=Limits(timeout_s=limits["timeout_s"], memory_bytes=limits["memory_bytes"]),
        thread_count=stored["threads"],
        should_measure=stored["measure"],
        use_cache=stored["cache"],
        rtol=stored["rtol"],
        atol=stored["atol"],
        worker_memory_bytes=stored["worker_memory_bytes"],
        worker_labels=tuple(stored["worker_labels"]),
    )


def encode_toolchain_spec(spec: ToolchainSpec, commit: str | None) -> JsonObject:
    """Encode what `resume` needs to find the toolchain again, without the password of any URL.

    A git toolchain is pinned to `commit`, since its branch may have moved by then.
    """
    install = spec.install
    stored_install = {
        "name": install.name,
        "kind": install.kind,
        "source": install.source,
        "revision": commit if commit and install.kind == "git" else install.revision,
        "packages": install.packages,
        "indexes": install.indexes,
        "build": install.build,
        "build_image": install.build_image,
        "build_env": install.build_env,
        "isolation": install.isolation,
        "base_image": install.base_image,
        "cuda": install.cuda,
    }
    return {
        "recipe": json.loads(strip_credentials(json.dumps(stored_install))),
        "env": spec.env,
        "pass_env": spec.pass_env,
        "for_cluster": spec.is_for_cluster,
    }


def decode_toolchain_spec(stored: JsonObject) -> ToolchainSpec:
    stored_install = stored["recipe"]
    install = InstallSpec(
        name=stored_install["name"],
        kind=stored_install["kind"],
        source=stored_install["source"],
        revision=stored_install["revision"],
        packages=stored_install["packages"],
        indexes=stored_install["indexes"],
        build=stored_install["build"],
        build_image=stored_install["build_image"],
        build_env=stored_install["build_env"],
        isolation=stored_install["isolation"],
        base_image=stored_install["base_image"],
        cuda=stored_install["cuda"],
    )
    return ToolchainSpec(
        install=install, env=stored["env"], pass_env=stored["pass_env"], is_for_cluster=stored["for_cluster"]
    )


def encode_toolchain_info(toolchain: ToolchainInfo) -> JsonObject:
    """The keys are the columns of `toolchains`."""
    return {
        "name": toolchain.name,
        "version": toolchain.version,
        "code": toolchain.code_digest,
        "python": toolchain.python_version,
        "lock": toolchain.lock,
        "commit": toolchain.commit,
        "image": toolchain.image,
    }


def decode_toolchain_info(stored: JsonObject) -> ToolchainInfo:
    return ToolchainInfo(
        name=stored["name"],
        version=stored["version"],
        code_digest=stored["code"],
        python_version=stored["python"],
        lock=stored["lock"],
        commit=stored["commit"],
        image=stored["image"],
    )


def encode_inventory(inventory: Inventory) -> JsonObject:
    return {
        "name": inventory.name,
        "arch": inventory.arch,
        "cpu_model": inventory.cpu_model,
        "cpu_features": inventory.cpu_features,
        "cores": inventory.cores,
        "memory_bytes": inventory.memory_bytes,
        "gpus": [{"uuid": gpu.uuid, "name": gpu.name, "arch": gpu.arch} for gpu in inventory.gpus],
        "labels": inventory.labels,
        "docker": inventory.docker,
        "devices": [_encode_device(device) for device in inventory.devices],
    }


def _encode_device(device: Device) -> JsonObject:
    return {
        "kind": device.kind,
        "name": device.name,
        "arch": device.arch,
        "nodes": device.nodes,
        "mounts": device.mounts,
        "env": device.env,
    }


def encode_comparison_spec(spec: ComparisonSpec) -> JsonObject:
    return {
        "kind": spec.kind.value,
        "base": spec.base,
        "head": spec.head,
        "threshold": spec.threshold,
        "budget_s": spec.budget_s,
        "builds": spec.measures_builds,
    }


def decode_comparison_spec(stored: JsonObject) -> ComparisonSpec:
    return ComparisonSpec(
        kind=ComparisonKind(stored["kind"]),
        base=stored["base"],
        head=stored["head"],
        threshold=stored["threshold"],
        budget_s=stored["budget_s"],
        measures_builds=stored["builds"],
    )


def encode_project(project: PytestProject) -> JsonObject:
    return {
        "name": project.name,
        "root": project.root,
        "cwd": project.cwd,
        "args": project.args,
        "blob": project.snapshot_digest,
        "targets": project.targets,
        "retries": project.retry_count,
        "timeout_s": project.timeout_s,
        "memory_bytes": project.memory_bytes,
        "threads": project.thread_count,
        "worker_labels": project.worker_labels,
        "selection": project.selection_digest,
        "against": project.baseline_run_id,
        "prefix": project.path_prefix,
        "words": project.repeat_args,
    }


def decode_project(stored: JsonObject) -> PytestProject:
    return PytestProject(
        name=stored["name"],
        root=stored["root"],
        cwd=stored["cwd"],
        args=stored["args"],
        snapshot_digest=stored["blob"],
        targets=stored["targets"],
        retry_count=stored["retries"],
        timeout_s=stored["timeout_s"],
        memory_bytes=stored["memory_bytes"],
        thread_count=stored["threads"],
        worker_labels=stored["worker_labels"],
        selection_digest=stored["selection"],
        baseline_run_id=stored["against"],
        path_prefix=stored["prefix"],
        repeat_args=stored["words"],
    )
