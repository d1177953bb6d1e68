"""Training in two real processes."""

import json
import os
import pickle
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
import torch
from helpers import has_exited, wait_until
from morrow.training.policy.distributed import find_loopback_interface
from morrow.training.policy.learner import choose_device
from morrow.training.settings import PolicySettings
from morrow.workspace.errors import UsageError

ENDLESS_FIT_SCRIPT = """
import pickle, signal, sys
from morrow.training.policy.fit import fit_policy
from morrow.training.settings import PolicySettings
from morrow.workspace.errors import MorrowError

signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a background job.
try:
    fit_policy(*pickle.load(sys.stdin.buffer), PolicySettings(device="cpu", processes=2, epochs=1e6), 0)
except MorrowError as error:
    print(error)
"""
# Each process has a gradient of its rank plus one, for its own rows and for one shared row.
AVERAGE_GRADIENTS_SCRIPT = """
import json, torch
from morrow.training.policy.distributed import run_distributed

def average_gradients(group):
    rows = torch.tensor([[4, 7], [1, 4, 9]][group.rank])
    gradients = {"table": (group.rank + 1.0) * rows[:, None].float(), "dense": torch.full((2,), group.rank + 1.0)}
    rows, means = group.average_gradients(rows, gradients, ["table"])
    return [rows.tolist(), means["table"].ravel().tolist(), means["dense"].tolist()]

if __name__ == "__main__":
    print(json.dumps(run_distributed(average_gradients, 2, torch.device("cpu"))))
"""


def test_two_processes_learn_planted_pattern_like_one_process(make_dataset):
    dataset = make_dataset([(user, day, (user + day) % 40) for user in range(200) for day in range(12)])
    serial_policy, parallel_policy = (
        dataset.fit(processes=process_count, repeat=False, trend=False) for process_count in (1, 2)
    )
    assert (dataset.score_users(parallel_policy).get_top_items(1)[1] == (np.arange(200) + 12) % 40).mean() > 0.95
    # With equal sequences and orders, the mean gradient of two half batches equals the full batch's, up to rounding.
    assert (
        np.abs(dataset.compute_probabilities(parallel_policy) - dataset.compute_probabilities(serial_policy))
        .sum(axis=1)
        .max()
        < 0.02
    )


@pytest.mark.slow
def test_gradients_are_averaged_over_union_of_rows(tmp_path):
    (tmp_path / "average.py").write_text(AVERAGE_GRADIENTS_SCRIPT)
    output = subprocess.run([sys.executable, tmp_path / "average.py"], check=True, stdout=subprocess.PIPE).stdout
    assert json.loads(output.splitlines()[-1]) == [[1, 4, 7, 9], [1, 6, 3.5, 9], [1.5, 1.5]]


def test_loopback_interface_is_found_by_address(monkeypatch):
    addresses = psutil.net_if_addrs()[find_loopback_interface()]
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"en0": [], "lo0": addresses})
    assert find_loopback_interface() == "lo0"
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"en0": []})
    with pytest.raises(UsageError, match=r"policy\.processes"):
        find_loopback_interface()


def test_more_processes_than_gpus_are_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert choose_device(PolicySettings(processes=2)).type == "cuda"
    assert choose_device(PolicySettings(processes=3, device="cpu")).type == "cpu"
    with pytest.raises(UsageError, match="is 3 and each process needs a GPU, but torch finds only 2"):
        choose_device(PolicySettings(processes=3))


@contextmanager
def start_endless_fit(dataset, temporary_directory, wait_for_training):
    """Yield the fit's process and its two rank processes, once they exist or, if `wait_for_training`, are training."""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    environment = os.environ | {"TMPDIR": str(temporary_directory), "GLOO_SOCKET_IFNAME": "no-such-interface"}
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS_FIT_SCRIPT], env=environment, start_new_session=True, **pipes
    ) as fit_process:

        def find_rank_processes():
            children = [
                child
                for child in psutil.Process(fit_process.pid).children()
                if "spawn_main" in " ".join(child.cmdline())
            ]
            return (
                len(children) == 2
                and not (wait_for_training and any(temporary_directory.glob("morrow-*/work")))
                and children
            )

        try:
            fit_process.stdin.write(pickle.dumps((dataset.data, dataset.until)))
            fit_process.stdin.close()
            yield fit_process, wait_until(find_rank_processes, timeout=120)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(fit_process.pid, signal.SIGKILL)


@pytest.mark.slow
def test_ranks_communicate_on_loopback_and_killed_rank_stops_fit(dataset, tmp_path):
    with start_endless_fit(dataset, tmp_path, wait_for_training=True) as (fit_process, rank_processes):
        connections = [
            connection
            for process in (psutil.Process(fit_process.pid), *rank_processes)
            for connection in process.net_connections()
        ]
        assert {connection.laddr.ip for connection in connections} in ({"127.0.0.1"}, {"::1"})
        rank_processes[1].kill()
        assert fit_process.wait(120) == 0
        assert all(map(has_exited, rank_processes))
        assert "One of the policy's 2 training processes ended early" in fit_process.stdout.read().decode()
    assert not any(tmp_path.glob("morrow-*"))


@pytest.mark.slow
@pytest.mark.parametrize("wait_for_training", [False, True], ids=["starting", "training"])
def test_ranks_exit_when_fit_is_killed(dataset, tmp_path, wait_for_training):
    with start_endless_fit(dataset, tmp_path, wait_for_training) as (fit_process, rank_processes):
        fit_process.kill()
        assert wait_until(lambda: all(map(has_exited, rank_processes)), timeout=120)
    assert not any(tmp_path.glob("morrow-*/work"))
