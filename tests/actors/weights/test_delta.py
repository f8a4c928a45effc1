import torch
from hypothesis import given
from hypothesis import strategies as st

from actors.weights.adapter import deserialize, serialize
from actors.weights.transfer.weight_delta import copy_changes, decode, encode

TENSORS = st.tuples(
    st.sampled_from([(), (1,), (255,), (256,), (3, 511), (2, 5, 99)]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([0, 0.002, 0.1, 1]),
)


@given(st.lists(TENSORS, min_size=1, max_size=4))
def test_a_delta_turns_the_old_tensors_into_the_new_ones_bit_for_bit(listed):
    torch.manual_seed(0)
    old = {
        str(n): (torch.randn(shape) * (torch.rand(shape) < 0.8)).to(kind) for n, (shape, kind, _) in enumerate(listed)
    }
    new = {name: each.where(torch.rand(each.shape) >= listed[int(name)][2], -each) for name, each in old.items()}  # -0
    for name, tensor in decode(deserialize(serialize(encode(new, old)))):
        copy_changes(old[name], tensor)
    for name, tensor in new.items():
        assert torch.equal(old[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8))


def test_a_changed_bfloat16_takes_three_bytes():
    new = (old := torch.ones(255 * 100, dtype=torch.bfloat16)).clone()
    new[1:51] = 2
    assert sum(each.nbytes for _, each in encode({"w": new}, {"w": old})) == 3 * (50 + 100)
