"""How nodes find each other, and what carries their all-reduce."""

import tempfile

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from dkd.distributed import network
from dkd.errors import UserError
from dkd.launch.links import nccl_transports
from dkd.launch.ray_cluster import temporary_folder

CHANNELS = {
    "0[0] -> 8[0] [send] via NET/IB/0/GDRDMA": "InfiniBand or RoCE",
    "1[c1000] -> 0[c1000] [receive] via NET/Socket/1 comm 0x7f nRanks 02": "TCP",
    "3[3] -> 14[6] [send] via NET/Libfabric/3/GDRDMA": "NET/Libfabric",
    "2[2] -> 3[3] via P2P/CUMEM": "NVLink or PCIe",
    "2[2] -> 3[3] via SHM/direct/direct": "host memory",
}
OTHER_LINES = st.text(st.characters(exclude_characters=">")) | st.just("NCCL INFO NET/IB : No device found.")


@given(st.lists(st.sampled_from(list(CHANNELS))), st.lists(OTHER_LINES), st.randoms())
def test_only_the_transports_of_nccls_channels_are_named(channels, other_lines, random):
    lines = [*(f"node:1:2 [0] NCCL INFO Channel 00/0 : {channel}" for channel in channels), *other_lines]
    random.shuffle(lines)
    assert nccl_transports("\n".join(lines)) == {CHANNELS[channel] for channel in channels}


def test_a_named_interface_gives_its_address_and_an_absent_one_is_refused(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.1.1")
    monkeypatch.setenv(network.INTERFACE_VARIABLE, "lo")
    assert network.node_address(dist.HashStore(), is_last=False) == "127.0.0.1"
    monkeypatch.setenv(network.INTERFACE_VARIABLE, "ib7")
    with pytest.raises(UserError, match=r"ib7 has no address on .* which has .*lo"):
        network.node_address(dist.HashStore(), is_last=False)


def test_ray_gets_a_temporary_folder_that_its_sockets_fit_in(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    for usual, chosen in [("/var/tmp", "/var/tmp"), (str(tmp_path / ("long" * 8)), "/tmp")]:
        monkeypatch.setattr(tempfile, "tempdir", usual)
        assert temporary_folder() == chosen
    monkeypatch.setenv("RAY_TMPDIR", "/dev/shm")
    assert temporary_folder() == "/dev/shm"
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / ("long" * 8)))
    with pytest.raises(UserError, match=r"RAY_TMPDIR is .* too long"):
        temporary_folder()
