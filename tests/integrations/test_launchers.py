"""The recipes of docs/launchers.md: Ray Train, srun, mpirun, and ranks that share a batch."""

import json
import multiprocessing
import os
import re
import shlex
import subprocess
import sys
import types

import pytest
import torch.distributed

import streamfmt as sf
from streamfmt.errors import OptionError
from testbed.servers import free_port
from tests.support.launch import LOOPBACK, ROOT
from tests.support.loading import flat, store
from tests.support.ray_cluster import ray_cluster

SAMPLES = 240
SCRIPT = """
import json, os, streamfmt as sf
loader = sf.StreamingDataLoader(sf.StreamingDataset("data"), 5, shuffle=True)
json.dump([number for batch in loader for number in batch.tolist()], open(f"seen-{os.getpid()}", "w"))
"""


@pytest.fixture
def dataset(tmp_path):
    return store(tmp_path / "data", range(SAMPLES), chunk_size=4)


def assert_shared_out(shares, ranks):
    assert list(map(len, shares)) == [SAMPLES // ranks] * ranks
    assert sorted(flat(shares)) == list(range(SAMPLES))


def findings(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("seen-*"))]


def test_ray_train_gives_each_sample_once(dataset, tmp_path):
    # Ray Train tells nodes by their address, so loopback has only one. Uneven ones are in test_clusters.py.
    pytest.importorskip("ray", reason="needs the ray extra")

    def train():
        loader = sf.StreamingDataLoader(
            sf.StreamingDataset(tmp_path / "data"), 5, shuffle=True, num_workers=1
        )
        seen = [number for batch in loader for number in batch.tolist()]
        (tmp_path / f"seen-{os.getpid()}").write_text(json.dumps(seen))

    with ray_cluster([2]) as cluster:
        import ray
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        run = RunConfig(storage_path=str(tmp_path / "runs"))
        TorchTrainer(train, scaling_config=ScalingConfig(num_workers=2), run_config=run).fit()
    assert_shared_out(findings(tmp_path), 2)


@pytest.mark.parametrize(
    ("launcher", "rank_variable", "size_variable"),
    [("srun", "SLURM_PROCID", "SLURM_NTASKS"), ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")],
)
def test_the_documented_task_shares_out_the_samples(
    dataset, tmp_path, launcher, rank_variable, size_variable
):
    # The launchers need more than loopback, so each task is run here with the variables that they would set.
    recipe = re.search(
        rf"^{launcher} .*?(sh -c .*)$", (ROOT / "docs/launchers.md").read_text(), re.MULTILINE
    )[1]
    task = shlex.split(recipe.replace("python", sys.executable))
    (tmp_path / "train.py").write_text(SCRIPT)
    for rank in range(2):
        variables = {rank_variable: str(rank), size_variable: "2"}
        subprocess.run(task, cwd=tmp_path, env=os.environ | variables, check=True, timeout=120)
    assert_shared_out(findings(tmp_path), 2)


def model_parallel_rank(rank, port, folder):
    """Be one of four ranks, of which each two share a batch, under a mesh and then under Lightning."""
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4, "GROUP_RANK": 0}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
    variables["GLOO_SOCKET_IFNAME"] = LOOPBACK
    os.environ.update({name: str(value) for name, value in variables.items()})
    dataset, seen = sf.StreamingDataset(folder / "data"), []

    def loader_on(data):
        return sf.StreamingDataLoader(
            dataset, 20, shuffle=True, rank=data.get_local_rank(), world_size=data.size()
        )

    class Module(lightning.LightningModule):
        def configure_model(self):
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def train_dataloader(self):
            return loader_on(self.device_mesh["data_parallel"])

        def training_step(self, batch):
            seen.extend(batch.tolist())
            return self.weight * 0

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
    lightning.Trainer(accelerator="cpu", devices=4, strategy=strategy, max_epochs=1, **quiet).fit(Module())
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    (folder / f"seen-{rank}").write_text(json.dumps([seen, flat(loader_on(mesh["dp"]))]))
    torch.distributed.barrier()


def test_ranks_that_share_a_model_get_equal_batches_by_a_mesh_and_under_lightning(dataset, tmp_path):
    import lightning  # noqa: F401 - once, for all the forks

    port, fork = free_port(), multiprocessing.get_context("fork")
    ranks = [fork.Process(target=model_parallel_rank, args=(rank, port, tmp_path)) for rank in range(4)]
    for rank in ranks:
        rank.start()
    try:
        for rank in ranks:
            rank.join(120)
            assert rank.exitcode == 0
    finally:
        for rank in ranks:
            rank.kill()
    tensor, pipeline = zip(*findings(tmp_path))
    assert (tensor[::2], pipeline[:2]) == (tensor[1::2], pipeline[2:])
    assert_shared_out(tensor[::2], 2)
    assert_shared_out(pipeline[:2], 2)


@pytest.fixture
def accelerator(monkeypatch):
    """Process 3 of 4, with a stand-in for DeepSpeed's plugin, since DeepSpeed is not installed."""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    plugin = types.SimpleNamespace(deepspeed_config={})
    monkeypatch.setattr(type(accelerator.state), "deepspeed_plugin", plugin)
    accelerator.state.process_index, accelerator.state.num_processes = 3, 4
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    return accelerator


@pytest.mark.parametrize("parallelism", ["autotp", "tp", "cp"])
def test_accelerate_names_the_ranks_that_share_a_batch(accelerator, dataset, parallelism):
    from accelerate import ParallelismConfig

    from streamfmt.integrations.accelerate import prepare_loader

    if parallelism == "autotp":
        accelerator.state.deepspeed_plugin.deepspeed_config["tensor_parallel"] = {"autotp_size": 2}
    else:
        accelerator.state.parallelism_config = ParallelismConfig(
            dp_shard_size=2, **{f"{parallelism}_size": 2}
        )
    with pytest.raises(OptionError, match="rank=1 and world_size=2"):
        prepare_loader(accelerator, sf.StreamingDataLoader(dataset, 5))
    loader = prepare_loader(accelerator, sf.StreamingDataLoader(dataset, 5, rank=1, world_size=2))
    assert next(iter(loader)).tolist() == [5, 6, 7, 8, 9]


@pytest.mark.parametrize(("given", "wanted"), [("auto", 5), (8, 8)])
def test_deepspeeds_automatic_batch_size_is_the_first_loaders(accelerator, dataset, given, wanted):
    from streamfmt.integrations.accelerate import prepare_loader

    config = accelerator.state.deepspeed_plugin.deepspeed_config
    config["train_micro_batch_size_per_gpu"] = given
    for batch_size in (5, 20):
        prepare_loader(accelerator, sf.StreamingDataLoader(dataset, batch_size))
    assert config["train_micro_batch_size_per_gpu"] == wanted
