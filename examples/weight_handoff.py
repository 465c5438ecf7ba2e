"""A trainer hands its weights to an inference process, without a copy.

    python examples/weight_handoff.py
    GPUCOMM_DRIVER=emulated python examples/weight_handoff.py    # without a GPU

The whole model is shared and opened once. After that two events take turns with it on the GPU, and
the hosts only say when they have recorded one: neither waits for the other's kernels. It runs on
PyTorch where that has a GPU, with any allocator setting but cudaMallocAsync. Otherwise the
arithmetic is done on the host, since `gpucomm.DeviceArray` has none.
"""

import importlib.util
import multiprocessing
import os
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import gpucomm
from gpucomm.cuda import Event

STEPS = 5
WIDTH = 256
NAMES = ("embedding.weight", "hidden.weight")


def initial(name: str) -> Any:
    return np.random.default_rng(len(name)).integers(-2, 3, (WIDTH, WIDTH)).astype(np.float32)


def infer(weights: dict[str, Any]) -> Any:
    return weights["embedding.weight"][0] @ weights["hidden.weight"] @ weights["head.weight"].T


class OnTorch:
    def __init__(self) -> None:
        import torch

        self._torch = torch
        torch.cuda.set_stream(torch.cuda.Stream())
        self.stream: object = torch.cuda.current_stream()

    def upload(self, values: Any) -> Any:
        return self._torch.from_numpy(values).cuda()

    def update(self, weight: Any) -> None:
        weight += 1

    def infer(self, views: dict[str, Any]) -> Any:
        return infer({name: self._torch.from_dlpack(view) for name, view in views.items()})

    def download(self, result: Any) -> Any:
        return result.cpu().numpy()


class OnDeviceArray:
    stream: object = None  # the legacy default stream

    def upload(self, values: Any) -> Any:
        return gpucomm.to_device(values)

    def update(self, weight: Any) -> None:
        weight[...] = weight.to_numpy() + 1

    def infer(self, views: dict[str, Any]) -> Any:
        return infer({name: view.to_numpy() for name, view in views.items()})

    def download(self, result: Any) -> Any:
        return result


def choose_arrays() -> OnTorch | OnDeviceArray:
    if os.environ.get("GPUCOMM_DRIVER") != "emulated" and importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return OnTorch()
    return OnDeviceArray()


def tied(weights: dict[str, Any]) -> dict[str, Any]:
    return weights | {"head.weight": weights["embedding.weight"]}


def train(pipe: Connection) -> None:
    arrays = choose_arrays()
    parameters = {name: arrays.upload(initial(name)) for name in NAMES}
    updated, read = Event(interprocess=True), Event(interprocess=True)
    # With PyTorch this would be model.state_dict(). The export ends with its one consumer.
    export = gpucomm.share({"weights": tied(parameters), "steps": STEPS}, opens=1)
    pipe.send((export.handle, updated, read))
    for _ in range(STEPS):
        pipe.recv()  # a wait covers only the records that were issued before it
        read.wait(arrays.stream)
        for weight in parameters.values():
            arrays.update(weight)
        updated.record(arrays.stream)
        pipe.send("updated")
    pipe.recv()
    # The memory and the events belong to this process, so it must outlast their use.
    export.wait_closed()


def serve(pipe: Connection) -> None:
    arrays = choose_arrays()
    handle, updated, read = pipe.recv()
    model, results = handle.open(), []
    pipe.send("opened")
    for _ in range(model["steps"]):
        pipe.recv()
        updated.wait(arrays.stream)
        results.append(arrays.infer(model["weights"]))
        read.record(arrays.stream)
        pipe.send("read")
    for step, result in enumerate(results, start=1):
        expected = infer(tied({name: initial(name) + step for name in NAMES}))
        if not np.allclose(arrays.download(result), expected, rtol=1e-2):
            raise SystemExit(f"the result after step {step} is wrong")
    print(f"{len(results)} versions of the weights gave the right results")


def main() -> None:
    # A child that is forked after CUDA has started cannot use it.
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    server = context.Process(target=serve, args=(there,), daemon=True)
    server.start()
    there.close()  # so that the server's death ends a recv here
    train(here)
    server.join()
    raise SystemExit(server.exitcode)


if __name__ == "__main__":
    main()
