"""Training in two processes that torchrun starts, and that communicate through gloo on loopback."""

import os
import subprocess
import sys

import pytest
import torch
from support import worker
from support.helpers import assert_close

from gpytorch_transport import settings


def test_two_processes_match_one_process_and_report_failures(tmp_path):
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    loopback_environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [sys.executable, *command, worker.__file__, tmp_path],
        check=True,
        timeout=280,
        env=os.environ | loopback_environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first["results"], worker.compute_results(None), 1e-8)
    assert_close(first["results"], second["results"], 0)
    assert "different data" in first["different_data_error"] == second["different_data_error"]
    assert "Another process could not" in first["failing_process_error"]
    assert second["failing_process_error"] == "IndexError"
    disconnection_error = (tmp_path / "disconnection_error.txt").read_text()
    assert "Process 0 of 2 lost the connection to another process" in disconnection_error


def test_distributed_setting_raises_without_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"), settings.distributed():
        pass
