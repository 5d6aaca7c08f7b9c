import copy

import torch
import torch.distributed as dist

import lowtide
from support import assert_same_gradients, compiled, mlp


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = mlp(3, 256)

    def forward(self, x):
        return self.blocks(x)


def test_ddp_plans_each_bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model = Model()
        twin = copy.deepcopy(model)
        function = compiled(torch.nn.parallel.DistributedDataParallel(twin, bucket_cap_mb=1))
        for x in torch.randn(3, 16, 256):
            model(x).sum().backward()
            function(x).sum().backward()
    finally:
        dist.destroy_process_group()
    assert_same_gradients(model, twin)
    assert len(lowtide.plans()) > 1
