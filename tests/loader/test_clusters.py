"""Each sample once on any shape of cluster, under the variables that each launcher sets."""

import itertools
import os
import random
import warnings
from unittest import mock

import pytest

import streamfmt as sf
from tests.support.loading import flat, numbers, padded, real

pytestmark = pytest.mark.filterwarnings("ignore:Each of .* nodes draws")

SAMPLES = 331
# The launchers that can number their processes round-robin too.
CYCLIC = ("ray", "srun", "mpirun")


def environments(launcher, nodes, cyclic=False):
    """Return each rank's variables on nodes of these sizes. Under srun and mpirun, the recipe sets RANK."""
    seats = [(node, local) for node, size in enumerate(nodes) for local in range(size)]
    if cyclic:
        seats.sort(key=lambda seat: seat[::-1])
    found = []
    for rank, (node, local) in enumerate(seats):
        on_node = {"LOCAL_RANK": local, "LOCAL_WORLD_SIZE": nodes[node]}
        own = {
            "torchrun": {**on_node, "GROUP_RANK": node},
            "deepspeed": {**on_node, "LOCAL_SIZE": nodes[node], "CROSS_RANK": node, "CROSS_SIZE": len(nodes)},
            "ray": {**on_node, "NODE_RANK": node},
            "srun": {"SLURM_PROCID": rank, "SLURM_NTASKS": len(seats), "SLURM_LOCALID": local},
            "mpirun": {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": len(seats)},
        }[launcher]
        variables = {"RANK": rank, "WORLD_SIZE": len(seats), **own}
        found.append({name: str(value) for name, value in variables.items()})
    return found


def random_cluster(generator):
    launcher = generator.choice(["torchrun", "deepspeed", *CYCLIC])
    nodes = [generator.randint(1, 8) for _ in range(generator.randint(1, 8))]
    if generator.random() < 0.5:  # sizes that divide the whole are the ones that look even to a rank
        nodes = [generator.choice([1, 2, 4]) for _ in nodes] if generator.random() < 0.5 else [2] * len(nodes)
    return environments(launcher, nodes, launcher in CYCLIC and generator.random() < 0.5)


def train(dataset, cluster, batch_size, state=None, steps=None, sharing=1):
    """Return the set of samples in each step, and the state, having checked that the ranks agree."""
    passes, states = [], []
    for rank, variables in enumerate(cluster):
        place = {"rank": rank // sharing, "world_size": len(cluster) // sharing} if sharing > 1 else {}
        with mock.patch.dict(os.environ, variables):
            loader = sf.StreamingDataLoader(dataset, batch_size, shuffle=True, **place)
            if state:
                loader.load_state_dict(state)
            passes.append([(batch.tolist(), loader.padding) for batch in itertools.islice(loader, steps)])
            states.append(loader.state_dict())
    assert states == states[:1] * len(cluster)
    assert passes == [passes[rank - rank % sharing] for rank in range(len(cluster))]
    return [sorted(real(step)) for step in zip(*passes[::sharing], strict=True)], states[0]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return numbers(tmp_path_factory.mktemp("numbers"), SAMPLES)


def steps_of(dataset, width, start=0):
    order = flat(sf.StreamingDataLoader(dataset, shuffle=True))
    return [sorted(order[first : first + width]) for first in range(start, SAMPLES, width)]


@pytest.mark.parametrize("seed", range(30))
def test_random_clusters_get_each_sample_once_also_across_a_resume(dataset, seed):
    generator = random.Random(seed)
    before, after = random_cluster(generator), random_cluster(generator)
    head, state = train(dataset, before, 2, steps=2)
    tail, _ = train(dataset, after, 3, state)
    assert head == steps_of(dataset, 2 * len(before))[:2]
    assert tail == steps_of(dataset, 3 * len(after), start=4 * len(before))
    assert sorted(flat(head + tail)) == list(range(SAMPLES))


@pytest.mark.parametrize("sharing", [1, 2])
@pytest.mark.parametrize(
    ("launcher", "nodes", "cyclic"),
    [
        ("ray", (2, 4, 2), False),
        ("ray", (4, 2, 2), True),
        ("torchrun", (2, 4, 2), False),
        ("ray", (8,), False),
    ],
)
def test_nodes_that_look_even_to_their_ranks_share_out_each_step(dataset, launcher, nodes, cyclic, sharing):
    steps, _ = train(dataset, environments(launcher, nodes, cyclic), 4, sharing=sharing)
    assert steps == steps_of(dataset, 4 * 8 // sharing)


@pytest.mark.parametrize(
    ("launcher", "nodes", "together"),
    [("torchrun", (4, 4), 4), ("deepspeed", (4, 4), 4), ("ray", (8,), 8), ("ray", (4, 4), 1)],
)
def test_ranks_deal_as_a_node_only_where_all_are_sure_to(dataset, launcher, nodes, together):
    told = sf.StreamingDataLoader(dataset, 4, shuffle=True, rank=5, world_size=8, ranks_per_node=together)
    with mock.patch.dict(os.environ, environments(launcher, nodes)[5]):
        assert padded(sf.StreamingDataLoader(dataset, 4, shuffle=True)) == padded(told)


@pytest.mark.parametrize(
    ("variables", "fix"),
    [
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "4"}, r"srun.*RANK=\$SLURM_PROCID"),
        ({"OMPI_COMM_WORLD_SIZE": "4", "SLURM_NTASKS": "1"}, r"mpirun.*RANK=\$OMPI_COMM_WORLD_RANK"),
        ({"PMI_RANK": "1", "PMI_SIZE": "4"}, r"mpirun.*RANK=\$PMI_RANK"),
        ({"PJRT_LOCAL_PROCESS_COUNT": "4"}, r"XLA.*global_ordinal"),
    ],
)
def test_a_launcher_that_sets_no_rank_is_warned_of_and_does_not_shard(dataset, variables, fix):
    with mock.patch.dict(os.environ, variables):
        with pytest.warns(sf.StreamfmtWarning, match=f"one of 4 processes of {fix}"):
            assert flat(sf.StreamingDataLoader(dataset)) == list(range(SAMPLES))
        with warnings.catch_warnings(action="error"):
            assert len(flat(sf.StreamingDataLoader(dataset, world_size=1))) == SAMPLES
            os.environ.update(RANK="1", WORLD_SIZE="4")
            assert len(flat(sf.StreamingDataLoader(dataset))) == 83


def test_a_single_task_in_a_larger_allocation_is_not_warned_of(dataset):
    variables = {"SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "1"}
    with mock.patch.dict(os.environ, variables), warnings.catch_warnings(action="error"):
        assert len(flat(sf.StreamingDataLoader(dataset))) == SAMPLES
