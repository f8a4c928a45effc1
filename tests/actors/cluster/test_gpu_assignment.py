from hypothesis import assume, given
from hypothesis import strategies as st

from actors.cluster.gpu_assignment import Slot, assign_ranks, assign_servers
from tests.tandem.planner.test_planning import layout


@given(per_node=st.sampled_from([4, 8]), sizes=st.lists(st.sampled_from([1, 2, 4, 8, 16]), min_size=2, max_size=6))
def test_colocated_servers_of_any_sizes_fill_whole_nodes_in_order_and_never_overlap(per_node, sizes):
    assume((num_nodes := -(-sum(sizes) // per_node)) > 1)
    arguments = f"--cluster.nodes {num_nodes} --rollout.colocate --rollout.tp {','.join(map(str, sizes))}"
    chosen = layout([(64, per_node)] * num_nodes, arguments)
    slots = [Slot(str(node), node, str(gpu)) for node in range(num_nodes) for gpu in range(per_node)]
    servers, ranks = assign_servers(slots, chosen), assign_ranks(slots, chosen)

    assert sorted(slot for parts in servers for part in parts for slot in part.slots) == list(range(sum(sizes)))
    for parts, size in zip(servers, sizes, strict=True):
        assert [len(part.devices) for part in parts] == [min(size, per_node)] * max(1, size // per_node)
        for part in parts:  # The rank that makes a GPU's handle sits on that GPU.
            assert [(ranks[slot].bundle, *ranks[slot].devices) for slot in part.slots] == [
                (part.bundle, gpu) for gpu in part.devices
            ]
