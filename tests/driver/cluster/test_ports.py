import socket

from driver.cluster.ray_node import free_ports


def test_ports_are_free_distinct_and_none_that_the_kernel_hands_out():
    [wanted] = free_ports([0])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        kept, *others = free_ports([wanted, taken.getsockname()[1], wanted, *[0] * 50])
    assert kept == wanted
    assert len({kept, *others}) == 53
    for port in others:
        assert 1024 < port < 32768
        socket.create_server(("127.0.0.1", port)).close()
