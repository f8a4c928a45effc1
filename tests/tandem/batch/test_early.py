from tandem.batch import early
from tests.tiny import sample

GROUPS = [[sample(group, response=[7, 8, group], reward=each) for each in (0, 1)] for group in range(4)]
BATCH = [each for group in GROUPS for each in group]


def groups_of(samples):
    return [each.group for each in samples[::2]]


def test_a_part_has_enough_new_tokens_and_leaves_a_group_for_the_last():
    assert [groups_of(early.next_part(GROUPS, {1: 0}, tokens)) for tokens in (12, 13)] == [[0, 2], []]


def test_the_last_part_is_the_whole_batch_if_a_group_that_was_taken_has_changed():
    taken = early.checksums(GROUPS[2] + GROUPS[0])
    assert groups_of(early.last_part(BATCH, taken)) == [1, 3]
    for other in (sample(0, response=[7, 8, 9], reward=0), sample(0, response=[7, 8, 0], reward=0.5)):
        assert groups_of(early.last_part([other, *BATCH[1:]], taken)) == [0, 1, 2, 3]
    assert groups_of(early.last_part(BATCH[2:], taken)) == [1, 2, 3]
