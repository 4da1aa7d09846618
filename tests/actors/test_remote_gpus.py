import os

import ray

from asyncrl.actors import remote


def test_an_actor_sees_its_gpus_in_one_order_however_ray_lists_them(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [5, 4])
    remote._show_only_own_gpus()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "4,5"
