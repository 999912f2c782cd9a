"""Runs a sweep's jobs as Ray tasks, on a cluster that exists or on one of its own."""

import contextlib
import importlib.util
import logging
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import psutil
import torch

from functional_rl._base.errors import InputError, check_count
from functional_rl.experiments.sweeps.jobs import Job
from functional_rl.experiments.sweeps.request import Request
from functional_rl.run.signals import Interruptions
from functional_rl.run.store import folder

RETRIES = 5
_SAVING_SECONDS = 60
# Jobs and results are small, and Ray would reserve a third of the memory.
_OBJECT_STORE_BYTES = 100 << 20
_PRIVATE = {
    # Ray's switch for one machine: it then uses loopback, and does not probe a public DNS address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def resolve(wanted: bool | int | str, device: str) -> int | str:
    """Check the `ray` argument. Return a cluster's address, or the number of workers to start here."""
    if importlib.util.find_spec("ray") is None:
        raise InputError("running on Ray needs the ray extra: pip install ray")
    if device not in ("cpu", "cuda"):
        raise InputError(f"Ray gives each worker its GPU, so device must be cpu or cuda, got {device!r}")
    if isinstance(wanted, str):
        if wanted != "auto" and not wanted.rpartition(":")[2].isdecimal():
            raise InputError(f"ray must be a number of workers, auto or HOST:PORT, got {wanted!r}")
        return wanted
    gpus = torch.cuda.device_count()
    if wanted is True:
        return max(1, gpus if device == "cuda" else _cores() // torch.get_num_threads())
    check_count("the number of Ray workers", wanted)
    if device == "cuda" and wanted > gpus:
        raise InputError(f"{wanted} Ray workers need a GPU each, and torch sees {gpus}")
    return wanted


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1


@contextlib.contextmanager
def local_cluster(workers: int, gpus: int = 0) -> Iterator[None]:
    """Start a cluster that uses loopback only, and stop it afterwards.

    Ray has no public switch for some of this. If a release renames one of the private names, the
    start fails before any process is launched.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _PRIVATE))
        import ray
        from ray._private import accelerators, node, ray_constants

        if ray.is_initialized():
            raise InputError('this process is already connected to Ray; pass ray="auto" to use that cluster')
        # Read at import, which may have happened earlier.
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Under `uv run`, Ray would have each worker resolve the project's packages again.
        stack.enter_context(mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        # With the dashboard and statistics off, this process would still query cloud metadata servers.
        stack.enter_context(mock.patch.object(node.Node, "start_api_server"))
        # A stated count turns detection off; that of TPUs also queries a metadata server.
        absent = dict.fromkeys(accelerators.get_all_accelerator_resource_names() - {"GPU"}, 0.0)
        stack.callback(_shut_down, set(psutil.Process().children(recursive=True)))
        ray.init(
            "local",
            num_cpus=workers,
            num_gpus=gpus,
            resources=absent,
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
        yield


def _shut_down(earlier: set[psutil.Process]) -> None:
    import ray

    # A worker that is already leaving when its cluster stops would linger.
    new = set(psutil.Process().children(recursive=True)) - earlier
    ray.shutdown()
    for process in new:
        with contextlib.suppress(psutil.Error):
            if process.name().startswith("ray::"):
                process.kill()


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    import ray

    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            ray.init(address, logging_level=logging.WARNING)
        yield


def run(jobs: Sequence[Job], where: int | str, say: Callable[[str], None], *, quiet: bool) -> None:
    """Run each job as one task. If some fail, the others finish before the first error is raised."""
    threads, gpus = torch.get_num_threads(), int(jobs[0].request.device == "cuda")
    packed = _pack(jobs[0].request)
    if isinstance(where, int):
        workers = min(where, len(jobs))
        cluster, cpus = local_cluster(workers, gpus * workers), 1
    else:
        cluster, cpus = _connected(where), threads
    with Interruptions() as signals, cluster:
        import ray

        # Ray has set a SIGTERM handler, which aborts the process before the workers have saved.
        signals.listen()
        # A process for each task, so that a finished population gives all of its memory back.
        task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=RETRIES, max_calls=1)(_work)
        request = ray.put(packed)
        paths = [os.path.abspath(path) for path in sys.path]
        running: dict[object, Job] = {}
        signals.holding = True
        try:
            for job in jobs:
                light = job._replace(request=None, out=job.out.resolve())  # type: ignore[arg-type]
                running[task.remote(light, request, threads, os.getcwd(), paths, quiet)] = job
            errors = _collect(running, signals, say)
        finally:
            # A cancelled task gets SIGINT, and writes a checkpoint.
            for reference in running:
                ray.cancel(reference)
            if running:
                ray.wait(list(running), num_returns=len(running), timeout=_SAVING_SECONDS)
    if errors:
        raise errors[0]


def _pack(request: Request) -> bytes:
    """Pickle here, so that a worker can set its import path before it loads the request."""
    from ray import cloudpickle

    try:
        packed: bytes = cloudpickle.dumps(request)  # type: ignore[no-untyped-call]
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise InputError(
            f"Ray cannot send the agent or environment to a worker ({error}); pass a function that makes it"
        ) from error
    return packed


def _collect(
    running: dict[object, Job], signals: Interruptions, say: Callable[[str], None]
) -> list[Exception]:
    import ray
    from ray.exceptions import RayError, RayTaskError

    errors: list[Exception] = []
    while running:
        ready, _ = ray.wait(list(running), timeout=0.5)
        # Here, because Ray would turn an exit inside `wait` into status 1.
        if signals.pending:
            signals.stop()
        if not ready:
            continue
        (reference,) = ready
        name = running.pop(reference).population.folder
        try:
            ray.get(reference)
        except RayTaskError as error:
            errors.append(error.cause if isinstance(error.cause, InputError | OSError) else error)
            say(f"{name} failed: {error.cause}")
        except RayError as error:
            errors.append(OSError(f"Ray gave up on {name}; run the sweep again to go on. {error}"))
            say(f"{name} failed: {type(error).__name__}")
        else:
            say(f"{name} is finished.")
    return errors


def _work(job: Job, request: bytes, threads: int, directory: str, paths: list[str], quiet: bool) -> None:
    path = job.out / folder.SWEEP
    if not path.exists() or folder.read_json(path).get("identity") != job.identity:
        raise InputError(f"a Ray worker cannot see {path}; the output folder must be on a shared file system")
    # Relative paths and `module:Id` environments then mean what they mean to the driver.
    if os.path.isdir(directory):
        os.chdir(directory)
    sys.path += [path for path in paths if path not in sys.path]
    torch.set_num_threads(threads)
    job._replace(request=pickle.loads(request)).run(quiet=quiet)
