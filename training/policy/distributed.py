"""Data-parallel training in several processes on one machine, with torch.distributed."""

import multiprocessing
import os
import shutil
import tempfile
import threading
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import joblib
import psutil
import torch
from torch import Tensor, distributed
from torch.multiprocessing.spawn import ProcessException, spawn

from ...workspace.errors import MorrowError, UsageError

_TIMEOUT = timedelta(minutes=10)  # For a process that is alive but unresponsive.


@dataclass(frozen=True)
class ProcessGroup:
    """This process's `rank` in a group of `size` processes. Each holds all the weights and applies the same updates."""

    rank: int = 0
    size: int = 1

    def average_tensor(self, values: Tensor) -> Tensor:
        """Overwrite `values` with their mean over the processes, and return them."""
        if self.size > 1:
            distributed.all_reduce(values.div_(self.size))
        return values

    def average_gradients(
        self, rows: Tensor, gradients: dict[str, Tensor], tables: Collection[str]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the union of all processes' `rows`, and the mean `gradients`.

        The gradients named in `tables` cover only `rows` on input, and the union on output. DistributedDataParallel
        would send whole tables, or sparse tensors, which NCCL does not support.
        """
        if self.size == 1:
            return rows, gradients
        max_row_count = rows.new_tensor([len(rows)])
        distributed.all_reduce(max_row_count, distributed.ReduceOp.MAX)
        padded = torch.cat([rows, rows[:1].expand(int(max_row_count) - len(rows))])
        gathered = [torch.empty_like(padded) for _ in range(self.size)]
        distributed.all_gather(gathered, padded)
        union = torch.cat(gathered).unique()
        indices = torch.searchsorted(union, rows)
        aligned = [
            gradient.new_zeros(len(union), gradient.shape[1]).index_copy_(0, indices, gradient)
            if name in tables
            else gradient
            for name, gradient in gradients.items()
        ]
        means = self.average_tensor(torch.cat([gradient.ravel() for gradient in aligned])).split(
            [gradient.numel() for gradient in aligned]
        )
        return union, {
            name: mean.view_as(gradient) for name, mean, gradient in zip(gradients, means, aligned, strict=True)
        }


def run_distributed[Result](task: Callable[[ProcessGroup], Result], process_count: int, device: torch.device) -> Result:
    """Run `task` in `process_count` processes on `device`, and return the result of rank 0.

    If `process_count` is 1, `task` runs in this process.
    """
    if process_count == 1:
        return task(ProcessGroup())
    with tempfile.TemporaryDirectory(prefix="morrow-policy-") as name:
        directory = Path(name)
        # A memory-mapped array is shared by all the processes that read it.
        joblib.dump(task, directory / "work")
        try:
            spawn(_run_rank, (process_count, device, find_loopback_interface(), directory), process_count, daemon=True)
        except ProcessException as error:
            traceback.print_exc()
            raise MorrowError(
                f"One of the policy's {process_count} training processes ended early, so the others were stopped: "
                f"{str(error).strip().splitlines()[-1]}\n"
                "Run the day again. If memory ran out, first lower policy.processes in params.yaml."
            ) from None
        return joblib.load(directory / "result")


def find_loopback_interface() -> str:
    """Return the name of the network interface with the address 127.0.0.1: `lo` on Linux, and `lo0` on macOS."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == "127.0.0.1" for address in addresses):
            return name
    raise UsageError("No network interface has the address 127.0.0.1. Set policy.processes to 1 in params.yaml.")


def _run_rank(rank: int, world_size: int, device: torch.device, interface: str, directory: Path) -> None:
    threading.Thread(target=_exit_with_parent, args=[directory], daemon=True).start()
    # By default, both backends listen on an external interface.
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=f"={interface}")
    if device.type == "cuda":
        torch.cuda.set_device(rank)
    task = joblib.load(directory / "work", mmap_mode="c")
    store = distributed.FileStore(str(directory / "rendezvous"), world_size)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_TIMEOUT)
    distributed.barrier()
    # Every rank has mapped the file. Unlinking it frees its space as soon as they exit.
    (directory / "work").unlink(missing_ok=True)
    result = task(ProcessGroup(rank, world_size))
    if rank == 0:
        joblib.dump(result, directory / "result")
    distributed.destroy_process_group()


def _exit_with_parent(directory: Path) -> None:
    """Wait for the parent process to exit, then remove `directory` and exit.

    torch only sends SIGINT when the parent dies, which background jobs ignore and a starting process misses.
    """
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(directory, ignore_errors=True)
    os._exit(1)
