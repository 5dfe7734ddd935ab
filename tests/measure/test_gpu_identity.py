"""Which GPUs a machine is said to have, and what the doctor says of Triton. A script plays nvidia-smi."""

import sysconfig

import pytest
import torch

from longwatch.measure import machine
from longwatch.measure.doctor.engine import check_triton
from longwatch.measure.doctor.finding import Level


def program(path, text=""):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def two_cards(tmp_path, monkeypatch):
    program(tmp_path / "nvidia-smi", 'case "$*" in *--id=1*) echo T4;; *) echo A100; echo T4;; esac')
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    machine._gpus_of_torch.cache_clear()
    yield
    machine._gpus_of_torch.cache_clear()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that sees no GPU")
def test_cards_that_torch_cannot_use_are_no_part_of_the_machine(two_cards):
    assert machine.this_machine("box").hardware["gpus"] == []


@pytest.mark.parametrize(("device", "gpus"), [("auto", ["T4", "A100"]), ("cuda:1", ["A100"]), ("cpu", [])])
def test_the_machine_has_torchs_cards_from_the_chosen_one_on(two_cards, monkeypatch, device, gpus):
    monkeypatch.setattr(machine, "call", lambda function, **options: ["T4", "A100"])
    assert machine.this_machine("box", device).hardware["gpus"] == gpus


def test_a_local_server_has_the_drivers_visible_cards(two_cards, monkeypatch):
    assert machine.server_machine("box", is_local=True).hardware["gpus"] == ["A100", "T4"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert machine.server_machine("box", is_local=True).hardware["gpus"] == ["T4"]


def test_the_doctor_names_what_triton_lacks_to_build_its_launchers(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(sysconfig, "get_path", lambda *names: str(tmp_path))
    assert "no C compiler" in check_triton().detail
    program(tmp_path / "clang")
    assert "Python.h is missing" in check_triton().detail and check_triton().level == Level.WARNING
    (tmp_path / "Python.h").touch()
    assert check_triton().level == Level.OK
