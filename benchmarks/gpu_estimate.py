"""Prices the GPU workloads on the stand-in for CUDA, beside their peers.

    python benchmarks/gpu_estimate.py [name ...]

anypca really runs, on the CPU, and its kernels are priced by a roofline model. The times are
ESTIMATES that rank designs, and are not results. The peers are priced without being run, and are
taken to be accurate, which favours them. Only on real hidden states, where a float32 `eigh` is
not, does the peer take a float64 one. `python -m anypca.bench --gpu` measures a real GPU.
"""

import argparse
import statistics
import sys
from pathlib import Path

import numpy as np
import torch
from real_data import load
from torch._subclasses import FakeTensorMode

import anypca
from anypca.bench import Workload

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from pretend_cuda import CARDS, PretendCuda

MOST_GAIN = 5  # No row counts for more in a mean.
HIDDEN_ROWS = 40_000
WORKLOADS = {
    "tall": ((500_000, 1024), 64, torch.float32),
    "hidden": ((131_072, 2048), 128, torch.bfloat16),
    "embeddings": ((500_000, 384), 64, torch.float16),
    "thin": ((4_000_000, 32), 8, torch.float32),
    "large": ((20_000, 6000), 50, torch.float32),
    "genes": ((2000, 50_000), 20, torch.float32),
    "stack": ((256, 256, 384), 3, torch.float32),
    "whiten": ((200_000, 768), 768, torch.float32),
    "real": ((HIDDEN_ROWS, 768), 200, torch.float32),
}


def data(name):
    shape, k, dtype = WORKLOADS[name]
    if name == "real":  # The hidden states of a language model, repeated to fill the shape.
        return torch.from_numpy(np.resize(load("gpt2-hidden"), shape))
    return torch.from_numpy(Workload(name, shape, k).make()).to(dtype)


def covariance(x, k):
    x = x.float()
    centred = x - x.mean(-2, keepdim=True)
    torch.linalg.eigh(centred.mT @ centred)


def covariance_in_float64(x, k):
    centred = x - x.mean(-2, keepdim=True)
    torch.linalg.eigh((centred.mT @ centred).double())


def gram(x, k):
    x = x.float()
    centred = x - x.mean(-2, keepdim=True)
    torch.linalg.eigh(centred @ centred.mT)[1][..., -k:].mT @ centred


def lowrank(x, k):
    torch.pca_lowrank(x.float(), max(2 * k, 16), niter=5)


def peers_work(name):
    shape, k, dtype = WORKLOADS[name]
    peers = [covariance if shape[-1] <= shape[-2] else gram]
    if name == "real":
        peers = [covariance_in_float64]
    if 8 * k <= min(shape[-2:]):
        peers.append(lowrank)
    for peer in peers:
        with FakeTensorMode(), PretendCuda() as gpu:
            x = torch.empty(shape, dtype=dtype).to("cuda")
            with gpu.meter() as work:
                peer(x, k)
        yield work


def our_work(x, k, tf32):
    with PretendCuda(hidden_tf32=tf32) as gpu:
        x = x.to("cuda")
        with gpu.meter() as work:
            anypca.fit(x, k, stacked=x.ndim > 2)
    return work


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--no-tf32", action="store_true", help="skip the fits under TF32")
    parser.add_argument("--parts", action="store_true", help="show where the time goes")
    options = parser.parse_args()
    gains = {card: [] for card in CARDS}
    for name in options.names:
        x, k, peers = data(name), WORKLOADS[name][1], list(peers_work(name))
        ours = our_work(x, k, tf32=False)
        lowered = ours if options.no_tf32 else our_work(x, k, tf32=True)
        for card in CARDS:
            time, rival = ours.seconds(card), min(peer.seconds(card) for peer in peers)
            gains[card].append(min(rival / time, MOST_GAIN))
            print(
                f"{name:11}{card:9}{1e3 * time:7.1f} ms, peer {1e3 * rival:7.1f} ms: "
                f"{rival / time:5.2f}×; under TF32 it takes {lowered.seconds(card) / time:.2f}×",
                ours.report(card) if options.parts else "",
                flush=True,
            )
    for card, rows in gains.items():
        print(
            f"{card}: estimated mean {statistics.geometric_mean(rows):.2f}×, least {min(rows):.2f}×"
        )


if __name__ == "__main__":
    main()
