"""Real process groups on this machine, in processes that start once and serve every test."""

import multiprocessing
import os
import tempfile
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from moesaic import _native

REPLY_TIMEOUT_SECONDS = 120


class RankPool:
    """Processes joined through a file store and the loopback interface. They start on first use."""

    def __init__(self, device, processes):
        self.device, self.size = device, processes
        self.processes, self.pipes, self.store = [], [], None

    def start(self):
        self.store = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("spawn")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (rank, self.size, self.device, self.store.name, theirs)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.store is not None:
            self.store.cleanup()
        self.processes, self.pipes, self.store = [], [], None

    def run(self, job):
        if not self.processes:
            self.start()
        for pipe in self.pipes:
            pipe.send(job)
        if failure := self._first_failure():
            self.stop()  # The other ranks may be waiting in a collective.
            pytest.fail(failure, pytrace=False)

    def _first_failure(self):
        pending = list(self.pipes)
        while pending:
            ready = wait(pending, REPLY_TIMEOUT_SECONDS)
            if not ready:
                return f"processes {[self.pipes.index(pipe) for pipe in pending]} hang"
            pending.remove(ready[0])
            try:
                failure = ready[0].recv()
            except EOFError:
                failure = "died"
            if failure:
                return f"process {self.pipes.index(ready[0])}: {failure}"
        return None


@dataclass
class Ranks:
    pool: RankPool
    backend: str
    size: int

    def run(self, check, *arguments):
        """Calls `check(group, device, *arguments)` on every rank, all seeded alike."""
        self.pool.run((self.backend, self.size, check, arguments))


def _serve(rank, world_size, device, store, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    _native.poison_allocations(True)
    dist.init_process_group("gloo", init_method=f"file://{store}/store", rank=rank, world_size=world_size)
    groups = {("gloo", world_size): dist.group.WORLD}
    while True:
        backend, size, check, arguments = pipe.recv()
        # The last processes, so that a rank in the group differs from the rank in the world.
        members = list(range(world_size - size, world_size))
        try:
            if (backend, size) not in groups:
                groups[backend, size] = dist.new_group(members, backend=backend)
            if rank in members:
                torch.manual_seed(0)
                check(groups[backend, size], device, *arguments)
            pipe.send(None)
        except (Exception, pytest.fail.Exception):
            pipe.send(traceback.format_exc())
