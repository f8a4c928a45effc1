import os

import pytest

from tandem.system.hardware import Node, has_nvlink, memory_limit, this_node
from tests import fakes


@pytest.mark.parametrize(("num_gpus", "link", "expected"), [(8, "NV18", True), (2, "PHB", False), (1, "NV18", False)])
def test_nvlink_is_read_from_the_matrix_and_not_from_its_legend(num_gpus, link, expected):
    assert has_nvlink(fakes.topology(num_gpus, link)) is expected


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA B200", "B200"),
        ("NVIDIA GB300", "GB300"),
        ("NVIDIA GH200 480GB", None),
    ],
)
def test_the_kind_of_gpu(name, kind):
    assert Node("", 1, 1, name).kind == kind


@pytest.mark.parametrize(("visible", "expected"), [(None, 4), ("1,3", 2), ("", 0), ("-1", 0)])
def test_gpus_are_counted_as_cuda_would(visible, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{fakes.nvidia_smi(tmp_path, 'NVIDIA GB200', 4)}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    node = this_node()
    assert (node.gpus, node.nvlink) == (expected, expected > 0)


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/docker/x", "memory/memory.limit_in_bytes")],
)
def test_the_memory_limit_of_any_enclosing_cgroup_counts(line, file, tmp_path):
    (tmp_path / "own").write_text(line)
    (tmp_path / "memory.max").write_text("max")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("12345\n")
    assert memory_limit(tmp_path, tmp_path / "own") == 12345
